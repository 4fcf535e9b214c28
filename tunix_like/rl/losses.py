"""Turns a learner's `compute_loss` into an objective for the training step, and checks what users' code returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tunix_like.errors import require
from tunix_like.objectives import policy
from tunix_like.rl.batch import Array, RolloutBatch
from tunix_like.training.objective import Objective
from tunix_like.training.readouts import Outputs

Inputs = tuple[RolloutBatch, Array]  # with the advantages
Result = tuple[Array, Mapping[str, Any]]


def checked_advantages(found: Any, batch: RolloutBatch, culprit: str) -> np.ndarray:
    """`[B, T]`, and zero outside the mask."""
    advantages, mask = np.asarray(found, np.float32), batch.response_mask
    require(
        advantages.shape in (mask.shape, mask.shape[:1], (len(mask), 1)),
        f"{culprit} must return advantages of shape {mask.shape[:1]} or {mask.shape}, not {advantages.shape}.",
    )
    advantages = np.where(mask, advantages.reshape(len(mask), -1), 0)
    require(
        np.isfinite(advantages).all(),
        f"{culprit} returned advantages that are not finite. An unscored reward is NaN.",
    )
    return advantages


def checked_loss(result: Any, mask: Array, culprit: str) -> Result:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    require(
        getattr(loss, "shape", None) in ((), mask.shape[:1], mask.shape)
        and isinstance(metrics, Mapping),
        f"{culprit} must give a loss that is a scalar or has shape [B] or [B, T], here {mask.shape}, "
        f"and may give a dict of metrics with it. It gave {getattr(loss, 'shape', type(loss).__name__)}.",
    )
    return loss, metrics


def objective(
    compute_loss: Callable[[Array, RolloutBatch, Array], Result],
    reduce: Callable[[Array, Array], Array],
    built_in: bool,
) -> Objective:
    def unreduced(outputs: Outputs, inputs: Inputs) -> Result:
        batch, new = copy.copy(inputs[0]), outputs["log_probs"]
        batch.entropy = outputs["entropy"]
        if batch.old_log_probs is None:
            batch.old_log_probs = jax.lax.stop_gradient(new)
        values, own = checked_loss(
            compute_loss(new, batch, inputs[1]), batch.response_mask, compute_loss.__qualname__
        )
        metrics = {
            "entropy": batch.entropy,
            "sampler_gap": jnp.abs(batch.old_log_probs - batch.sampler_log_probs),
        }
        if batch.ref_log_probs is not None:
            metrics["kl"] = policy.kl_k3(new, batch.ref_log_probs)
        return values, metrics | dict(own)

    def loss(outputs: Outputs, inputs: Inputs) -> Result:
        values, metrics = unreduced(outputs, inputs)
        return reduce(values, inputs[0].response_mask), metrics

    # A user's loss may count padding, as `advantages.mean()` does, so it gets arrays no wider than the batch.
    return Objective(loss, exact_width=not built_in)
