"""Turns a learner's `compute_loss` into an objective for the training step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tunix_like.config.rl import AlgorithmConfig
from tunix_like.errors import require
from tunix_like.objectives import policy, reduce
from tunix_like.objectives.results import checked_loss, per_pair_shapes
from tunix_like.rl.batch import ROLLOUTS, BatchTree, RolloutBatch, SequenceBatch, scored_parts
from tunix_like.training.objective import LossBatch, LossResult
from tunix_like.training.readouts import Outputs

ComputeLoss = Callable[[Any, Any, Any], Any]


class LossInputs(NamedTuple):
    """What a compiled loss gets beside the model's outputs."""

    batch: BatchTree
    advantages: Float[np.ndarray, "..."] | None = None
    step: int = 0


def checked_advantages(result: Any, batch: RolloutBatch, name: str) -> Float[np.ndarray, "b t"]:
    """Returns what the function `name` gave as `[B, T]`, with zeros outside the mask."""
    advantages = np.asarray(result, np.float32)
    mask = batch.response_mask
    require(
        advantages.shape in (mask.shape, mask.shape[:1], (len(mask), 1)),
        f"{name} must return advantages of shape {mask.shape[:1]} or {mask.shape}, "
        f"not {advantages.shape}.",
    )
    advantages = np.where(mask, advantages.reshape(len(mask), -1), 0)
    require(
        np.isfinite(advantages).all(),
        f"{name} returned advantages that are not finite. An unscored reward is NaN.",
    )
    return advantages


def loss_batch(
    batch: object,
    advantages: np.ndarray | None,
    step: int,
    is_needed: Bool[np.ndarray, " b"] | None = None,
) -> LossBatch:
    """Returns a batch as the training step takes it. `is_needed` leaves some rollouts unscored."""
    sequences = {name: part.sequences() for name, part in scored_parts(batch).items()}
    if is_needed is not None:
        rollouts = sequences[ROLLOUTS]
        sequences[ROLLOUTS] = replace(rollouts, mask=rollouts.mask & is_needed[:, None])
    return LossBatch(sequences, LossInputs(BatchTree.of(batch), advantages, step))


def policy_loss(
    compute_loss: ComputeLoss, outputs: dict[str, Outputs], inputs: LossInputs
) -> LossResult:
    """Fills in the model's outputs, calls `compute_loss`, and adds the usual metrics."""
    batch = jax.tree.map(lambda x: x, inputs.batch).unflatten()  # The copy may be written to.
    parts = scored_parts(batch)
    log_probs = {name: outputs[name]["log_probs"] for name in parts}
    for name, part in parts.items():
        part.entropy = outputs[name]["entropy"]
        if part.old_log_probs is None:  # This is the batch's only update.
            part.old_log_probs = jax.lax.stop_gradient(log_probs[name])
        if isinstance(part, SequenceBatch):
            part.log_probs = log_probs[name]

    name = getattr(compute_loss, "__qualname__", "compute_loss")
    first_name, first = next(iter(parts.items()))
    new_log_probs = log_probs[ROLLOUTS] if isinstance(batch, RolloutBatch) else log_probs
    result = compute_loss(new_log_probs, batch, inputs.advantages)
    per_pair = per_pair_shapes(len(first.token_ids))
    per_sequence = [part.token_ids.shape[:1] for part in parts.values()]
    values, own_metrics = checked_loss(result, first.token_ids.shape, name, per_pair + per_sequence)
    require(
        values.ndim < 2 or ROLLOUTS in parts or len(parts) == 1,
        f"{name} gave a loss for each token, but the batch has several sets "
        "of sequences to average it over. Sum it over each sequence.",
    )

    metrics: dict[str, Array] = {"entropy": first.entropy}
    if isinstance(first, RolloutBatch):
        metrics["sampler_gap"] = jnp.abs(first.old_log_probs - first.sampler_log_probs)
    if first.ref_log_probs is not None:
        metrics["kl"] = policy.kl_k3(log_probs[first_name], first.ref_log_probs)
    return values, metrics | dict(own_metrics)


@dataclass(frozen=True)
class LossAveraging:
    """How an RL loss's values are averaged over the batch."""

    config: AlgorithmConfig
    max_length: int

    def weights(self, shape: tuple[int, ...], inputs: LossInputs) -> np.ndarray:
        """Returns the weight of each of a loss's values."""
        mask = next(iter(scored_parts(inputs.batch.unflatten()).values())).response_mask
        if len(shape) == 2:
            return mask * self.token_weights(mask)[:, None]
        if shape == mask.shape[:1]:
            is_counted = self.is_counted(mask)
            return is_counted / max(is_counted.sum(), 1)
        return reduce.mean_weights(shape)

    def token_weights(self, mask: Bool[np.ndarray, "b t"]) -> Float[np.ndarray, " b"]:
        return reduce.token_weights(mask, self.config.loss_agg_mode, self.max_length)

    def is_counted(self, mask: Bool[np.ndarray, "b t"]) -> Bool[np.ndarray, " b"]:
        """Returns whether each sequence counts in a mean. One that was masked out does not."""
        return (mask.sum(1) > 0) | (not self.config.mask_truncated)
