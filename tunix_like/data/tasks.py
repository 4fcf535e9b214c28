"""Built-in tasks: rows with a `prompt` and an `answer`."""

import http.client
import itertools
import os
import random
import urllib.request
from collections.abc import Callable
from typing import Any, Literal

from tunix_like.data.readers.reader import read
from tunix_like.data.rows import LocatedRow
from tunix_like.devices import compilation_cache
from tunix_like.errors import UserError, require

Split = Literal["train", "test"]

HELD_OUT_SUMS = 64
GSM8K_URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/{split}.jsonl"
GSM8K_INSTRUCTION = 'Think step by step, then give the final number after "####".'


def sums(split: Split = "train") -> list[dict[str, Any]]:
    """The 400 questions "What is a + b?" with a and b from 1 to 20, of which 64 are held out as the test split."""
    _check(split)
    pairs = list(itertools.product(range(1, 21), repeat=2))
    held_out = set(random.Random(0).sample(pairs, HELD_OUT_SUMS))
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "answer": a + b,
            "completion": f"{a + b}",
        }
        for a, b in pairs
        if ((a, b) in held_out) == (split == "test")
    ]


def gsm8k(split: Split = "train", path: str | os.PathLike[str] | None = None) -> list[LocatedRow]:
    """Grade-school word problems (Cobbe et al. 2021; MIT licence), from `path` or else from their public source."""
    _check(split)
    rows = read(path or _download(GSM8K_URL.format(split=split), f"gsm8k-{split}.jsonl"))
    asked = [rows[i] for i in range(len(rows))]
    for row in asked:
        require(
            "question" in row and "answer" in row,
            f"{row.where}: GSM8K has the columns question and answer.",
        )
        require(
            "prompt" in row.derived,
            f"{row.where}: GSM8K has no column prompt. Give this file as the data itself.",
        )
        row["prompt"][-1]["content"] += f"\n{GSM8K_INSTRUCTION}"
    return asked


def _check(split: str) -> None:
    require(split in ("train", "test"), f"The split must be train or test, not {split!r}.")


def _download(url: str, name: str) -> os.PathLike[str]:
    path = compilation_cache.cache_folder() / name
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                partial.write_bytes(response.read())
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"Could not download {url} ({error}). Fetch it another way, and give its path: --data gsm8k:SPLIT:PATH"
            ) from error
        partial.replace(path)
    return path


TASKS: dict[str, Callable[..., Any]] = {"sums": sums, "gsm8k": gsm8k}
