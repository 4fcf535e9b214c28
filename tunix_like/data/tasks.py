"""Provides the built-in tasks, whose rows have a `prompt` and an `answer`."""

import http.client
import itertools
import os
import random
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from tunix_like.data.readers.reader import read
from tunix_like.data.rows import LocatedRow, Rows
from tunix_like.devices import compilation_cache
from tunix_like.errors import UserError, require

Split = Literal["train", "test"]

HELD_OUT_SUMS = 64
GSM8K_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master"
    "/grade_school_math/data/{split}.jsonl"
)
GSM8K_INSTRUCTION = 'Think step by step, then give the final number after "####".'
DOWNLOAD_TIMEOUT_SECONDS = 60


def sums(split: Split = "train") -> list[dict[str, Any]]:
    """Returns questions "What is a + b?", with a and b from 1 to 20.

    Of the 400 questions, 64 are held out as the test split.
    """
    _check_split(split)
    all_pairs = list(itertools.product(range(1, 21), repeat=2))
    test_pairs = set(random.Random(0).sample(all_pairs, HELD_OUT_SUMS))

    rows = []
    for a, b in all_pairs:
        pair_split = "test" if (a, b) in test_pairs else "train"
        if pair_split == split:
            prompt = [{"role": "user", "content": f"What is {a} + {b}?"}]
            rows.append({"prompt": prompt, "answer": a + b, "completion": str(a + b)})
    return rows


def gsm8k(split: Split = "train", path: str | os.PathLike[str] | None = None) -> list[LocatedRow]:
    """Returns GSM8K's grade-school word problems (Cobbe et al. 2021; MIT licence).

    Args:
        split: The split to download from the authors' repository. It is downloaded only once.
        path: A local copy to read instead.
    """
    _check_split(split)
    if not path:
        path = _download(GSM8K_URL.format(split=split), f"gsm8k-{split}.jsonl")
    dataset = read(path)
    rows = [dataset[index] for index in range(len(dataset))]
    for row in rows:
        if "question" not in row or "answer" not in row:
            raise UserError(f"{row.where}: GSM8K has the columns question and answer.")
        if "prompt" not in row.derived:
            raise UserError(
                f"{row.where}: GSM8K has no column prompt. Give this file as the data itself."
            )
        question = row["prompt"][-1]
        question["content"] += f"\n{GSM8K_INSTRUCTION}"
    return rows


def _check_split(split: str) -> None:
    require(split in ("train", "test"), f"The split must be train or test, not {split!r}.")


def _download(url: str, name: str) -> Path:
    """Returns the path of the file `name` in the cache, after downloading it if it is missing."""
    path = compilation_cache.cache_folder() / name
    if path.is_file():
        return path

    path.parent.mkdir(parents=True, exist_ok=True)
    # The file is renamed once it is whole, so that no other process reads half of it.
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            partial.write_bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download {url} ({error}). "
            "Fetch it another way, and give its path: --data gsm8k:SPLIT:PATH"
        ) from error
    partial.replace(path)
    return path


TASKS: dict[str, Callable[..., Rows]] = {"sums": sums, "gsm8k": gsm8k}
