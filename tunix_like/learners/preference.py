"""Learning from preferences: pairs (DPO and its relatives), and single answers marked good or bad (KTO)."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tunix_like.batching.trie import Sequences
from tunix_like.config.supervised import DPOConfig, KTOConfig, PreferenceConfig
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow
from tunix_like.errors import require
from tunix_like.learners.supervised import Batch, SupervisedLearner
from tunix_like.metrics import MetricsBuffer
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.objectives import preference, reduce
from tunix_like.objectives.pairs import PairLoss
from tunix_like.rl.batch import Array
from tunix_like.training.readouts import LogProbs, Outputs
from tunix_like.training.reference import Reference, reference_weights


class DPOLearner(SupervisedLearner):
    """Any registered preference loss on `prompt`, `chosen` and `rejected`.

    The `reference` defaults to the model as it is now, and none is built for a loss that does not read one.
    """

    config_class = DPOConfig
    config_base = PreferenceConfig
    default_learning_rate = 1e-6
    method = "dpo"

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        algo_config: PreferenceConfig | None = None,
        training_config: TrainingConfig | None = None,
        *,
        reference: Decoder | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.name, self.pair_loss = self.algo_config.loss_fn, PairLoss(self.algo_config)
        if self.pair_loss.needs_reference:
            self.reference = Reference(
                reference_weights(self.trainer.binding, reference), self.training_config
            )
        require(
            self.reference or reference is None,
            f"The reference would have no effect: the loss {self.name!r} does not read one. Leave it out.",
        )

    def _apply_algo_config(self) -> None:
        self.pair_loss = PairLoss(self.algo_config)
        super()._apply_algo_config()

    def _code(self) -> dict[str, Any]:
        return super()._code() | {"preference loss": self.pair_loss.function}

    def _encode(self, row: LocatedRow) -> tuple[list[Example], list]:
        return self.examples.pair(row), []

    def _complete(self, batch: Batch, metrics_buffer: MetricsBuffer) -> None:
        if self.reference:
            with metrics_buffer.phase("reference"):
                batch.arrays["reference"] = self.reference.totals(batch.sequences)

    def _loss(self, outputs: Outputs, arrays: dict[str, Array]) -> tuple[Array, dict]:
        pairs = jnp.arange(len(arrays["mask"])).reshape(-1, 2)
        losses, metrics = self.pair_loss(
            outputs["log_probs"], arrays["mask"], arrays.get("reference"), pairs
        )
        return losses.mean(), metrics


class KTOLearner(SupervisedLearner):
    """KTO on `prompt`, `completion` and a true or false `label`. A pair counts as one row of each kind."""

    name = method = "kto"
    config_class = KTOConfig
    default_learning_rate = 1e-6
    reference: Reference

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        algo_config: KTOConfig | None = None,
        training_config: TrainingConfig | None = None,
        *,
        reference: Decoder | None = None,
    ) -> None:
        super().__init__(model, tokenizer, algo_config, training_config)
        self.reference = Reference(
            reference_weights(self.trainer.binding, reference), self.training_config
        )

    def _encode(self, row: LocatedRow) -> tuple[list[Example], list]:
        labelled = self.examples.labelled(row)
        return [example for example, _ in labelled], [label for _, label in labelled]

    def _complete(self, batch: Batch, metrics_buffer: MetricsBuffer) -> None:
        with metrics_buffer.phase("reference"):
            batch.arrays["reference"] = self.reference.totals(batch.sequences)
            batch.arrays["mismatched"] = np.float32(0)
            if batch.sequences.group_ids.any():
                mismatched = _mismatched(batch.sequences)
                ratios = self.trainer.score(mismatched, LogProbs())[
                    "log_probs"
                ] - self.reference.log_probs(mismatched)
                batch.arrays["mismatched"] = ratios.sum(1).mean()

    def _loss(self, outputs: Outputs, arrays: dict[str, Array]) -> tuple[Array, dict]:
        config, ratios = (
            self.algo_config,
            reduce.row_sums(outputs["log_probs"], arrays["mask"]) - arrays["reference"],
        )
        weights = config.desirable_weight, config.undesirable_weight
        losses, metrics = preference.kto(
            ratios, arrays["extra"] > 0, arrays["mismatched"], config.beta, *weights
        )
        return losses.mean(), metrics


def _mismatched(sequences: Sequences) -> Sequences:
    """Each prompt, followed by the answer from half a batch away."""
    spans = [np.flatnonzero(mask)[[0, -1]] for mask in sequences.mask]
    prompts = [ids[:first] for ids, (first, _) in zip(sequences.token_ids, spans, strict=True)]
    answers = [
        ids[first : last + 1] for ids, (first, last) in zip(sequences.token_ids, spans, strict=True)
    ]
    half = len(answers) // 2
    return Sequences.of(
        [
            [Example.after(*pair)]
            for pair in zip(prompts, answers[half:] + answers[:half], strict=True)
        ]
    )
