"""Writes an export's README.md, which the Hugging Face Hub shows as its model card."""

import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import yaml

from tunix_like import buckets
from tunix_like.models import history
from tunix_like.models.history import Stage
from tunix_like.models.language_model import LanguageModel

FILE = "README.md"
SIGNATURE = (
    "<!-- tunix_like wrote this card ({:08x}). Once it is edited, no export replaces it. -->\n"
)


def write(model: LanguageModel, is_adapter: bool, folder: Path, target: buckets.AnyPath) -> None:
    """Writes the model's history to `folder`, and its card unless `target` has the user's own."""
    record = model.source.history
    (folder / history.FILE).write_text(json.dumps(record.to_json(), indent=2))
    if (target / FILE).exists() and not is_ours((target / FILE).read_bytes()):
        return

    metadata: dict[str, object] = {}
    if "model_type" in model.source.config:  # A user's own module is for no library.
        metadata["library_name"] = "peft" if is_adapter else "transformers"
    metadata["pipeline_tag"] = "text-classification" if model.has_scalar_head else "text-generation"
    metadata["tags"] = ["tunix_like", *dict.fromkeys(stage.method for stage in record.stages)]
    base = "a model that was loaded from a folder"
    if record.base_model:
        metadata["base_model"] = record.base_model
        base = _code(record.base_model)

    kind = "LoRA adapter" if is_adapter else "reward model" if model.has_scalar_head else "model"
    parts = [f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", "# Model card"]
    parts.append(f"This {kind} was made from {base} with tunix_like.")
    for stage in record.stages:
        parts += _describe(stage)
    text = ("\n\n".join(parts) + "\n\n").encode(errors="backslashreplace")
    (folder / FILE).write_bytes(text + _signature(text))


def _describe(stage: Stage) -> list[str]:
    length = "1 step" if stage.steps == 1 else f"{stage.steps:,} steps"
    parts = [f"## {_code(stage.method)}, {length}"]
    if stage.held_out:
        names = dict.fromkeys(name for results in stage.held_out.values() for name in results)
        header = ["On held-out rows", *(f"At step {step}" for step in stage.held_out)]
        rows = [
            [_code(name), *(_number(results.get(name)) for results in stage.held_out.values())]
            for name in names
        ]
        parts.append(_table(header, rows))
    settings = [[_code(name), _code(json.dumps(value))] for name, value in stage.settings.items()]
    return [*parts, _table(["Setting", "Value"], settings)]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(text: str) -> str:
    """Returns a code span, without the characters that would end it or its cell."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _signature(text: bytes) -> bytes:
    return SIGNATURE.format(zlib.crc32(text)).encode()


def is_ours(card: bytes) -> bool:
    """Returns whether we wrote this card, and nobody has edited it."""
    return card.endswith(_signature(card[: -len(_signature(b""))]))
