"""Makes a model of a checkpoint, by putting its weights on the model that its run began with."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import simulation
from tunix_like.errors import UserError, require
from tunix_like.models import lora as adapters
from tunix_like.models import notices, score_head, token_rows, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import base_weights, fingerprint, frozen_checksum
from tunix_like.models.hf.chat_template import turn_end_ids
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.hf.load import ModelName, is_adapter
from tunix_like.models.history import History
from tunix_like.models.variables import ungroup
from tunix_like.runs import format_1, run_folder
from tunix_like.runs.checkpoint import Checkpoint
from tunix_like.runs.model_record import ModelRecord, tokenizer_from_json

WEIGHTS_PREFIX = "model:weights:"
REMEDY = "Name the model that its run began with by --base_model (base_model=)."


class CheckpointModel:
    """The model that a checkpoint holds.

    Attributes:
        start: The model whose config and frozen weights it has.
    """

    def __init__(self, name: ModelName, base_model: ModelName | None) -> None:
        self._name = name
        self._checkpoint = checkpoint = Checkpoint.open(name)
        self._is_base_given = base_model is not None
        self._job: dict[str, Any] = {}
        if "model" in checkpoint.state:
            require(
                checkpoint.state["model"],
                f"{name} holds the weights of a module of your own, which `load` can't build. "
                "Give a learner that module, and the checkpoint as branch_from.",
            )
            self._record = ModelRecord(**checkpoint.state["model"])
        else:
            checkpoints = checkpoint.path.parent
            output = run_folder.output_beside(checkpoints)
            settings = run_folder.read_record(output / "settings.json") if output else {}
            self._job = checkpoint.state.get("job") or format_1.read_job(output, checkpoints)
            self._record = ModelRecord.from_settings(settings, self._job)
        self.start = base_model or self._record.start
        require(self.start, f"The checkpoint {name} does not name its model. {REMEDY}")

    def tokenizer(self) -> Tokenizer | None:
        """Returns the tokenizer that was trained with, unless an older release left it out."""
        files = self._checkpoint.tokenizer_files()
        return tokenizer_from_json(files) if files else None

    def load(
        self, load_start: Callable[..., tuple[Decoder, Tokenizer]], lora: LoRAConfig | None
    ) -> tuple[Decoder, Tokenizer]:
        """Returns the model and its tokenizer. `lora` adds adapters to a fully trained model."""
        own_lora = LoRAConfig(**self._record.lora) if self._record.lora else None
        if own_lora:
            require(
                lora in (None, own_lora),
                f"{self._name} has adapters already, and training goes on with them. "
                "Leave out `lora`.",
            )
            lora = None
        require(
            not (lora and lora.base_bits),
            "base_bits can't quantise a checkpoint. Export it, and load the export.",
        )
        try:
            brings_adapters = not run_folder.names_a_checkpoint(self.start) and is_adapter(
                self.start
            )
            model, tokenizer = load_start(self.start, lora=None if brings_adapters else own_lora)
        except UserError as error:
            raise UserError(
                f"The checkpoint {self._name} needs the model that its run began with. "
                f"{error} {'' if self._is_base_given else REMEDY}"
            ) from error

        known_ends = turn_end_ids(tokenizer)
        tokenizer = self.tokenizer() or tokenizer
        self._shape_as_trained(model, tokenizer)
        if not simulation.current():
            self._require_same_frozen_weights(model, tokenizer, known_ends)
            self._set_weights(model, narrow=lora is not None)
        history = self._checkpoint.state.get("history")
        model.source = dataclasses.replace(
            model.source,
            origin=str(self._checkpoint.path),
            history=History.from_json(history) if history else model.source.history,
            tokenizer=tokenizer,
            token_count=len(tokenizer),
        )
        if lora:  # No base that PEFT could load has these weights, so an export is merged.
            adapters.attach(model, lora)
            notices.say(
                f"A run with these adapters needs {self._name} to resume, and its own run may "
                "delete it. It is safer to export the checkpoint, and to train on the export."
            )
        return model, tokenizer

    def _shape_as_trained(self, model: Decoder, tokenizer: Tokenizer) -> None:
        record = self._record
        vocabulary.grow(model, tokenizer, record.vocab_size)
        if 0 < record.vocab_size < model.vocab_size:  # An adapter had cut the tables.
            vocabulary.resize(model, record.vocab_size)
        if record.has_scalar_head:
            score_head.attach(model, tokenizer.pad_token_id)
        for table, ids in record.token_rows.items():
            token_rows.set_updates(model, table, ids, np.zeros((len(ids), model.spec.dim)))

    def _require_same_frozen_weights(
        self, model: Decoder, tokenizer: Tokenizer, known_ends: Collection[int]
    ) -> None:
        shapes = {name: variable.get_value().shape for name, variable in model.variables().items()}
        stored_names = _weight_names(self._shapes)
        message = f"{self.start} is not the model that the run of {self._name} began with. {REMEDY}"
        require(
            all(shapes.get(name) == self._shapes[stored] for name, stored in stored_names.items()),
            message,
        )
        if not self._has_frozen_weights(model, stored_names):
            # The run may have been loaded with a chat_template, which gave these tokens new rows.
            new_ends = [i for i in turn_end_ids(tokenizer) if i not in known_ends]
            vocabulary.start_as_end_of_text(model, tokenizer, new_ends)
            require(self._has_frozen_weights(model, stored_names), message)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self._checkpoint.array_shapes()

    def _set_weights(self, model: Decoder, narrow: bool) -> None:
        """With `narrow`, matrices get the compute type, as those do that LoRA freezes."""
        stored_names = _weight_names(self._shapes)
        variables = model.variables()
        targets = {}
        for name, stored_name in stored_names.items():
            old = variables[name].get_value()
            dtype = model.compute_dtype if narrow and old.ndim > 1 else jnp.float32
            targets[stored_name] = jax.ShapeDtypeStruct(old.shape, dtype, sharding=old.sharding)
            old.delete()
        values = self._checkpoint.read(targets)
        for name, stored_name in stored_names.items():
            variables[name].set_value(values[stored_name])

    def _has_frozen_weights(self, model: Decoder, trained: Collection[str]) -> bool:
        """Returns whether the weights that were not trained are those that the run had."""
        record = self._record
        if base_weights(model).keys() <= set(trained):
            return True
        is_same_dtype = record.compute_dtype == model.compute_dtype.name
        if record.frozen_checksum is None:
            # An older release summed the adapters too, and named an adapter's base in its place.
            # So its sum proves less, and the user's word overrules it.
            if self._is_base_given or not is_same_dtype:
                return True
            return fingerprint(model) == self._job["starting weights"]
        if not is_same_dtype and "float16" in (record.compute_dtype, model.compute_dtype.name):
            return True  # One side has rounded the weights in another way.
        return frozen_checksum(model, trained) == record.frozen_checksum


def _weight_names(arrays: Collection[str]) -> dict[str, str]:
    """Returns the name of each trained weight in the checkpoint, by its name in the model."""
    groups: dict[str, dict[str, str]] = {}
    for stored_name in arrays:
        if stored_name.startswith(WEIGHTS_PREFIX):
            group, name = stored_name.removeprefix(WEIGHTS_PREFIX).split(":")
            groups.setdefault(group, {})[name] = stored_name
    return ungroup(groups)
