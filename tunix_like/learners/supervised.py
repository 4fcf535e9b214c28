"""What the learners that train on given text share: rows to examples, one objective, weighted evaluation."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunix_like.batching.trie import Sequences
from tunix_like.config.supervised import SFTConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import Dropped, Example, Examples
from tunix_like.data.rows import LocatedRow, Rows, blaming
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.learners.base import Learner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models import token_rows
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Binding
from tunix_like.rl.batch import Array
from tunix_like.runs import run_folder
from tunix_like.runs.feed import Work
from tunix_like.training.objective import Objective
from tunix_like.training.readouts import LogProbs, Outputs


@dataclass
class Batch:
    sequences: Sequences
    arrays: dict[str, Any]  # what the loss sees: "mask", and whatever the learner adds
    weight: float  # what the loss is a mean over


def _tokens_to_train(model: Decoder, tokenizer: Tokenizer, config: TrainingConfig) -> list[int]:
    """The tokens whose rows LoRA trains too. A run that goes on keeps those that its checkpoints have arrays for."""
    stored = run_folder.stored_job(config)
    if stored is None:
        return token_rows.never_trained(model, tokenizer)
    return [
        i for i in stored.get("trained tokens", []) if i < model.spec.vocab_size
    ]  # it may be another model's job


class SupervisedLearner(Learner):
    """A subclass says what a row becomes (`_encode`), what else its loss needs (`_complete`), and the loss."""

    config_class: type[SFTConfig]
    config_base: type[SFTConfig] | None = (
        None  # if more than `config_class` and its subclasses will do
    )
    scalar_head = False

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        algo_config: SFTConfig | None = None,
        training_config: TrainingConfig | None = None,
    ) -> None:
        self.algo_config = algo_config or self.config_class()
        # Every config extends SFT's, so the nearest built-in class decides.
        kind = next(
            (
                one
                for one in type(self.algo_config).__mro__
                if one.__module__ == SFTConfig.__module__
            ),
            None,
        )
        require(
            kind is self.config_class or isinstance(self.algo_config, self.config_base or ()),
            f"algo_config must be a {self.config_class.__name__}, not a {type(self.algo_config).__name__}.",
        )
        self.algo_config.check()
        if not self.scalar_head:
            model.require_language_head()
        codec = ChatCodec(tokenizer).using(self.algo_config.chat_template_kwargs)
        self.examples = Examples(codec, model.spec.max_positions, self.algo_config.max_length)
        self._trained_tokens: list[int] = []
        if model.source.lora and not self.scalar_head:
            self._trained_tokens = _tokens_to_train(
                model, tokenizer, training_config or TrainingConfig()
            )
            token_rows.attach(model, self._trained_tokens)
        super().__init__(Binding(model), tokenizer, training_config)

    @abc.abstractmethod
    def _encode(self, row: LocatedRow) -> tuple[list[Example], list[Any]]:
        """The row's sequences, and a value for each that goes into the batch's "extra" array."""

    @abc.abstractmethod
    def _loss(
        self, outputs: Outputs, arrays: dict[str, Array]
    ) -> tuple[Array, Mapping[str, Any]]: ...

    def _complete(self, batch: Batch, metrics_buffer: MetricsBuffer) -> None:
        """Adds what needs a model, such as the reference's log-probs."""

    def _weight(self, sequences: Sequences) -> float:
        return len(sequences.mask)

    @property
    def _readout(self) -> Any:
        return LogProbs()

    @functools.cached_property
    def _objective(self) -> Objective:
        return Objective(self._loss)

    def _job(self, rows: Rows) -> dict[str, Any]:
        return super()._job(rows) | {"trained tokens": self._trained_tokens}

    def _check(self, rows: Sequence[LocatedRow]) -> None:
        for row in rows:
            self._try_encoding(row)

    def _keeps(self, row: LocatedRow) -> bool:
        return not isinstance(self._try_encoding(row), str)

    def _length(self, row: LocatedRow) -> int:
        return max(len(example.ids) for example in self._encode(row)[0])

    def _try_encoding(self, row: LocatedRow) -> tuple[list[Example], list[Any]] | str:
        """The row's encoding, or the reason to drop it."""
        try:
            with blaming(row.where):
                examples, extra = self._encode(row)
                highest = max(example.ids.max() for example in examples)
                if highest >= self.model.spec.vocab_size:
                    raise UserError(
                        f"The model has no embedding for token {highest}, {self.tokenizer.decode([highest])!r}. "
                        "Leave it out of the tokenizer, or add one with resize_token_embeddings in transformers."
                    )
        except Dropped as reason:
            return str(reason)
        return examples, extra

    def _encode_all(
        self, rows: Sequence[LocatedRow], metrics_buffer: MetricsBuffer
    ) -> list[tuple[list[Example], list[Any]]]:
        results = hosts.map_shared(self._try_encoding, rows)
        encoded = [result for result in results if not isinstance(result, str)]
        metrics_buffer.dropped += [result for result in results if isinstance(result, str)]
        metrics_buffer.rows_used += len(encoded)
        metrics_buffer.add("dropped_rows", len(results) - len(encoded), np.sum)
        return encoded

    def _batch(
        self, encoded: list[tuple[list[Example], list[Any]]], metrics_buffer: MetricsBuffer
    ) -> Batch | None:
        if not encoded:
            return None
        sequences = Sequences.of([examples for examples, _ in encoded])
        metrics_buffer.add(
            "tokens", [len(example.ids) for examples, _ in encoded for example in examples], np.sum
        )
        extra = np.array([value for _, values in encoded for value in values], np.float32)
        return Batch(sequences, {"mask": sequences.mask, "extra": extra}, self._weight(sequences))

    def _prepare(self, work: Work) -> Batch | None:
        with work.metrics_buffer.phase("data"):
            return self._batch(
                self._encode_all(work.rows, work.metrics_buffer), work.metrics_buffer
            )

    def _held_out_batch(
        self, rows: Sequence[LocatedRow], start: int, metrics_buffer: MetricsBuffer
    ) -> Batch | None:
        return self._batch(self._encode_all(rows, metrics_buffer), metrics_buffer)

    def _learn(self, batch: Batch, rate: float, metrics_buffer: MetricsBuffer) -> None:
        self._complete(batch, metrics_buffer)
        with metrics_buffer.phase("update"):
            plan = self.trainer.plan(batch.sequences)
            metrics_buffer.add_all(
                self.trainer.step(plan, self._readout, self._objective, batch.arrays, rate)
            )

    def _evaluate(
        self, rows: Sequence[LocatedRow], start: int, metrics_buffer: MetricsBuffer
    ) -> None:
        if batch := self._held_out_batch(rows, start, metrics_buffer):
            self._complete(batch, metrics_buffer)
            metrics_buffer.add_all(
                self.trainer.evaluate(
                    batch.sequences, self._readout, self._objective, batch.arrays
                ),
                batch.weight,
            )
