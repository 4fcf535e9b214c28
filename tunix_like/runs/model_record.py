"""Records what a checkpoint's weights are put on, so that the checkpoint can be loaded alone."""

import dataclasses
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunix_like import buckets
from tunix_like.errors import require
from tunix_like.models import token_rows, trainable
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import frozen_checksum
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.export import is_adapter_alone
from tunix_like.runs.settings import fields_of

TOKENIZER_FILES = ("tokenizer.json", *files.TOKENIZER_SETTING_FILES)


@dataclass(frozen=True)
class ModelRecord:
    """How to build the model that was trained.

    Attributes:
        start: The model to load for the config, and for the weights that were not trained.
        lora: The fields of the model's `LoRAConfig`, if it has one.
        token_rows: The tokens whose rows LoRA trained, by the name of their table.
        frozen_checksum: It stands for the weights that were not trained. An older release
            recorded none.
    """

    start: str
    lora: dict[str, Any] | None
    vocab_size: int
    token_rows: dict[str, list[int]]
    has_scalar_head: bool
    compute_dtype: str
    frozen_checksum: int | None

    @classmethod
    def of(cls, model: Decoder, trained: Collection[str]) -> "ModelRecord":
        source = model.source
        # An adapter or a checkpoint that the model was loaded from may soon be gone. It is needed
        # only if some of its weights were not trained again.
        needs_origin = source.origin not in ("", source.name) and (
            set(trained) != set(trainable.trained_names(model))
            or bool(source.lora and (source.has_own_tables or not is_adapter_alone(model)))
        )
        rows = token_rows.trained_rows(model)
        return cls(
            start=source.origin if needs_origin else source.name,
            lora=fields_of(source.lora) or None,
            vocab_size=model.vocab_size,
            token_rows={table: list(map(int, rows[table].ids)) for table in rows},
            has_scalar_head=model.has_scalar_head,
            compute_dtype=model.compute_dtype.name,
            frozen_checksum=frozen_checksum(model, trained),
        )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], job: Mapping[str, Any]) -> "ModelRecord":
        """Returns the record for a checkpoint that has none, from its run's files."""
        lora = {
            name.removeprefix("lora."): value
            for name, value in job.items()
            if name.startswith("lora.")
        }
        return cls(
            start=settings.get("model", ""),
            lora=lora or None,
            vocab_size=0,
            token_rows={},
            has_scalar_head=job["learner"] == "RewardLearner",
            compute_dtype=settings.get("compute_dtype", ""),
            frozen_checksum=None,
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def tokenizer_to_json(tokenizer: files.Tokenizer) -> dict[str, str]:
    """Returns the text of each of a tokenizer's files, by its path."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        names = buckets.matching(buckets.local_files(Path(scratch)), TOKENIZER_FILES)
        return {name: Path(scratch, name).read_bytes().decode() for name in names}


def tokenizer_from_json(texts: Mapping[str, str]) -> files.Tokenizer:
    require(
        buckets.matching(texts, TOKENIZER_FILES) == list(texts),
        "The checkpoint's tokenizer has files that no tokenizer has.",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in texts.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).write_bytes(text.encode())
        return files.load_tokenizer(Path(scratch))
