"""What the learners that train on given text share: rows become examples, and one loss is used."""

import abc
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tunix_like import registry
from tunix_like.batching.sequences import Sequences
from tunix_like.config.supervised import SupervisedConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data import preview
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import Example, ExampleBuilder, RowDropped
from tunix_like.data.rows import LocatedRow, blaming
from tunix_like.devices import hosts
from tunix_like.errors import UserError, require
from tunix_like.learners.base import Learner, tracing_step
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.own_model import as_language_model
from tunix_like.objectives import reduce
from tunix_like.objectives.results import checked_loss, per_pair_shapes
from tunix_like.rl.batch import BatchArray, BatchTree, batch_fields
from tunix_like.rl.losses import LossInputs
from tunix_like.runs.feed import PendingStep
from tunix_like.training.objective import LossBatch, LossResult, Objective
from tunix_like.training.readouts import LogProbs, LogProbsAndEntropy, Outputs, PerChunk, Readout

MOST_SEQUENCES_SHOWN = 2
RL_HOOKS = ("collect_rollouts", "flatten", "collate_fn", "compute_advantages")


@dataclass(kw_only=True)
class SupervisedBatch:
    """The sequences of one step. A pair's chosen answer is followed by its rejected one.

    Attributes:
        token_ids: `[B, T]`.
        response_mask: `[B, T]`. It is true on the tokens that are trained on.
        group_ids: `[B]`. The sequences that come from one row share an id.
        labels: `[B]`. This is KTO's label, a reward model's margin, or distillation's alpha.
        ref_log_probs: `[B, 1]`. If there is a reference, these are its sums over each sequence.
        mismatched_log_ratio: KTO's estimate of the KL divergence to the reference.
        entropy: `[B, T]`. In a loss of the user's, it is the model's, with gradient.
        divergence: `[B, T]`. In distillation's loss, it is that from the teacher, with gradient.
    """

    token_ids: BatchArray
    response_mask: BatchArray
    group_ids: BatchArray
    labels: BatchArray = None
    ref_log_probs: BatchArray = None
    mismatched_log_ratio: BatchArray = None
    entropy: BatchArray = None
    divergence: BatchArray = None

    def fields(self) -> dict[str, Any]:
        """Returns the fields by name, as a registered loss gets them."""
        return batch_fields(self)

    def sequences(self) -> Sequences:
        return Sequences(self.token_ids, self.response_mask, self.group_ids)


class EncodedRow(NamedTuple):
    examples: list[Example]
    labels: Sequence[float] = ()  # There is one for each example, if the algorithm has any.


class SupervisedLearner(Learner):
    """Trains on rows as they are given. A subclass may replace `compute_loss`."""

    config_class: ClassVar[type[SupervisedConfig]]
    shown_metrics = ("loss", "token_accuracy", "accuracy", "margin", "divergence", "reward")
    _defaults_follow_data = True

    def __init__(
        self,
        model: nnx.Module,
        tokenizer: Tokenizer,
        algo_config: SupervisedConfig | None = None,
        training_config: TrainingConfig | None = None,
    ) -> None:
        self.algo_config = algo_config or self.config_class()
        require(
            self._is_own_config(self.algo_config),
            f"algo_config must be a {self.config_class.__name__}, "
            f"not a {type(self.algo_config).__name__}.",
        )
        self.algo_config.check()
        self._check_hooks()

        language_model = as_language_model(model, tokenizer)
        codec = ChatCodec(tokenizer).with_template_kwargs(self.algo_config.chat_template_kwargs)
        self.examples = ExampleBuilder(
            codec, language_model.max_positions, self.algo_config.max_length
        )
        if self.algo_config.data_format != "reward":
            language_model.require_language_head()
        super().__init__(model, language_model, tokenizer, training_config)
        self._objective: Objective | None = None

    @abc.abstractmethod
    def compute_loss(self, log_probs: Float[Array, "b t"], batch: SupervisedBatch) -> Any:
        """Returns the loss, or the loss and a dict of metrics. It is compiled.

        `log_probs` is zero outside `batch.response_mask`. The loss may have a value for each
        token (averaged over the mask), for each sequence or pair (averaged), or be a scalar.
        """

    @abc.abstractmethod
    def _encode(self, row: LocatedRow) -> EncodedRow:
        """Returns the sequences of a row."""

    def _add_model_outputs(self, batch: SupervisedBatch, metrics: MetricsBuffer) -> None:
        """Adds what needs a model, such as the reference's log-probs, just before the update."""
        if self.reference:
            with metrics.phase("reference"):
                batch.ref_log_probs = self.reference.totals(batch.sequences())[:, None]

    def _registered_loss(self) -> Any:
        """Returns the registered function that the built-in `compute_loss` calls, if any."""
        return None

    def _readout(self, with_entropy: bool) -> Readout | PerChunk:
        return LogProbsAndEntropy() if with_entropy else LogProbs()

    def _evaluation_weight(self, batch: SupervisedBatch) -> float:
        """Returns the number of things that the batch's loss is a mean over."""
        return len(batch.token_ids)

    def _prepare_batch(self, step: PendingStep) -> SupervisedBatch | None:
        with step.metrics.phase("data"):
            return self._collate(self._encode_all(step.rows, step.metrics), step.metrics)

    def _held_out_batch(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> SupervisedBatch | None:
        return self._collate(self._encode_all(rows, metrics), metrics)

    def _learn(self, batch: SupervisedBatch, metrics: MetricsBuffer) -> None:
        self._add_model_outputs(batch, metrics)
        with metrics.phase("update"):
            loss_batch = self._loss_batch(batch)
            rate = self._learning_rate(self.trainer)
            metrics.add_means(self.trainer.step(loss_batch, self._current_objective(), rate))

    def _evaluate_rows(
        self, rows: Sequence[LocatedRow], start: int, metrics: MetricsBuffer
    ) -> None:
        if batch := self._held_out_batch(rows, start, metrics):
            self._add_model_outputs(batch, metrics)
            loss_batch = self._loss_batch(batch)
            results = self.trainer.evaluate(loss_batch, self._current_objective())
            metrics.add_means(results, self._evaluation_weight(batch))

    def _loss_batch(self, batch: SupervisedBatch) -> LossBatch:
        return LossBatch(batch.sequences(), LossInputs(BatchTree.of(batch), step=self.steps_done))

    def _current_objective(self) -> Objective:
        if self._objective is None:
            registered = self._registered_loss()
            has_users_hook = not registry.is_built_in(self.compute_loss)
            has_users_function = registered is not None and not registry.is_built_in(registered)
            # A user's loss may read the entropy, and may count padding. A preference loss can't,
            # since it gets only sums.
            users_code_gets_tokens = has_users_hook or (
                has_users_function and self._data_format == "sft"
            )
            self._objective = Objective(
                readout=self._readout(with_entropy=users_code_gets_tokens),
                loss=self._loss,
                weights=_weights,
                known_separable=not (has_users_hook or has_users_function),
                exact_width=users_code_gets_tokens,
                compares_outputs=self.reference is not None,
            )
        return self._objective

    def _apply_algo_config(self) -> None:
        self._objective = None

    def _loss(self, outputs: Outputs, inputs: LossInputs) -> LossResult:
        batch = inputs.batch.unflatten()
        batch.entropy = outputs.get("entropy")
        batch.divergence = outputs.get("divergence")
        main_output = outputs["scores"] if "scores" in outputs else outputs["log_probs"]
        with tracing_step(inputs.step):
            result = self.compute_loss(main_output, batch)
        per_pair = per_pair_shapes(len(main_output))
        loss, metrics = checked_loss(
            result, main_output.shape, f"{type(self).__name__}.compute_loss", per_pair
        )
        if "is_likeliest" in outputs:
            metrics = {"token_accuracy": outputs["is_likeliest"], **metrics}
        return loss, metrics

    def _check_hooks(self) -> None:
        name = type(self).__name__
        for hook in RL_HOOKS:
            require(
                not hasattr(self, hook),
                f"{name}.{hook} would never be called: only RL learners have that stage. "
                "A supervised learner has compute_loss(log_probs, batch).",
            )
        try:
            inspect.signature(self.compute_loss).bind("log_probs", "batch")
        except TypeError as error:
            raise UserError(
                f"{name}.compute_loss must take (self, log_probs, batch). "
                "A supervised learner has no advantages."
            ) from error

    def _check_rows(self, rows: Sequence[LocatedRow]) -> None:
        for row in rows:
            self._encode_or_drop(row)

    def _keeps(self, row: LocatedRow) -> bool:
        return isinstance(self._encode_or_drop(row), EncodedRow)

    def _preview(self, row: LocatedRow) -> list[str]:
        examples = self._encode(row).examples[:MOST_SEQUENCES_SHOWN]
        return [preview.marked(example, self.examples) for example in examples]

    def _row_length(self, row: LocatedRow) -> int:
        return max(len(example.ids) for example in self._encode(row).examples)

    def _encode_or_drop(self, row: LocatedRow) -> EncodedRow | str:
        """Returns the row's sequences, or the reason to drop it."""
        try:
            with blaming(row.where):
                encoded = self._encode(row)
                highest = max(example.ids.max() for example in encoded.examples)
                if highest >= self.trainer.model.vocab_size:
                    raise UserError(
                        f"The model has no embedding for token {highest}, "
                        f"{self.tokenizer.decode([highest])!r}. "
                        "Name it in added_tokens (--added_tokens) to give it one."
                    )
        except RowDropped as reason:
            return str(reason)
        return encoded

    def _encode_all(self, rows: Sequence[LocatedRow], metrics: MetricsBuffer) -> list[EncodedRow]:
        """Each host encodes its share of the rows."""
        results = hosts.map_items(self._encode_or_drop, rows)
        encoded = [result for result in results if isinstance(result, EncodedRow)]
        metrics.dropped += [result for result in results if isinstance(result, str)]
        metrics.rows_used += len(encoded)
        metrics.add("dropped_rows", len(results) - len(encoded), np.sum)
        return encoded

    def _collate(self, rows: list[EncodedRow], metrics: MetricsBuffer) -> SupervisedBatch | None:
        if not rows:
            return None
        sequences = Sequences.of([row.examples for row in rows])
        metrics.add(
            "tokens", [len(example.ids) for row in rows for example in row.examples], np.sum
        )
        labels = [label for row in rows for label in row.labels]
        return SupervisedBatch(
            token_ids=sequences.token_ids,
            response_mask=sequences.mask,
            group_ids=sequences.group_ids.astype(np.int32),
            labels=np.array(labels, np.float32) if labels else None,
        )


def _weights(shape: tuple[int, ...], inputs: LossInputs) -> np.ndarray:
    """Every trained token counts alike, and so does every sequence or pair."""
    if len(shape) < 2:
        return reduce.mean_weights(shape)
    mask = inputs.batch.unflatten().response_mask
    return mask * reduce.token_weights(mask)[:, None]
