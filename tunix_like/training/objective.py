"""A loss over the whole batch's per-token outputs, and its gradient with respect to them.

The outputs of all chunks lie end to end in a pool, which fills as micro-batches run. The loss always sees `[B, T]`
arrays gathered from that pool, so it never knows how the batch was cut.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from tunix_like.batching.packing import Plan
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.shapes import bucket
from tunix_like.training.readouts import Outputs

# (outputs as [B, T] arrays, the learner's batch) -> (loss, metrics). A [B, T] metric is averaged over scored tokens.
Loss = Callable[[Outputs, Any], tuple[Float[Array, ""], Mapping[str, Any]]]

OUTPUTS = "batch"  # what a dry run counts the pool as


class Objective:
    """A loss, compiled apart from the model.

    Args:
        exact_width: Whether the loss must see arrays exactly as wide as the batch, at the price of a small compilation
            for each width. Otherwise they are padded with zeros to a power of two.
    """

    def __init__(self, loss: Loss, exact_width: bool = False) -> None:
        self.exact_width = exact_width

        def value(pool: Outputs, index: Array, batch: Any) -> tuple[Array, dict[str, Array]]:
            scored = index >= 0
            total, metrics = loss(
                {name: jnp.where(scored, x[index], 0) for name, x in pool.items()}, batch
            )
            if "balance" in pool:
                metrics = {**metrics, "expert_balance": _average(pool["balance"][index], scored)}
                total += metrics["expert_balance"]
            return total, {
                name: _average(x, scored) for name, x in {**metrics, "loss": total}.items()
            }

        def differentiate(
            pool: Outputs, index: Array, batch: Any
        ) -> tuple[Outputs, dict[str, Array]]:
            return jax.grad(value, has_aux=True)(pool, index, batch)

        self.differentiate = program(holds=OUTPUTS)(differentiate)


def _average(x: Any, scored: Array) -> Array:
    if jnp.shape(x) == scored.shape:
        return jnp.where(scored, x, 0).sum() / jnp.maximum(scored.sum(), 1)
    return jnp.mean(x)


class Pool:
    """The outputs of one batch so far, and the gradients that were handed out for them."""

    def __init__(self, objective: Objective, plan: Plan, batch: Any, mesh: Mesh) -> None:
        rows, width = plan.index.shape
        padded = width if objective.exact_width else bucket(width, least=64)

        def widen(x: Any, value: int = 0) -> Any:
            if np.shape(x)[:2] != (rows, width):
                return x
            return np.pad(
                x, [(0, 0), (0, padded - width)] + [(0, 0)] * (x.ndim - 2), constant_values=value
            )

        self._objective, self._plan = objective, plan
        self._inputs = arrays.put((widen(plan.index, -1), jax.tree.map(widen, batch)), mesh)
        self._size = bucket(max(plan.pool_size, rows * bucket(width, least=64)))
        self._outputs: Outputs = {}
        self._handed_out: Outputs = {}

    def store(self, start: int, chunks: list[Outputs]) -> int:
        """Writes chunks from `start` on, and returns where they end."""
        if not self._outputs:
            self._outputs, self._handed_out = _empty_pools(tuple(chunks[0]), self._size)
        for chunk in chunks:
            self._outputs = _write(self._outputs, chunk, np.int32(start))
            start += _length(chunk)
        return start

    def gradients(self, start: int, chunks: list[Outputs], loss_scale: float) -> list[Outputs]:
        """The scaled loss's gradient at the chunks that were stored from `start` on, with the pool as it now is."""
        grads, _ = self._objective.differentiate(self._outputs, *self._inputs)
        pieces = []
        for chunk in chunks:
            piece, self._handed_out = _hand_out(
                grads, self._handed_out, np.int32(start), _length(chunk), np.float32(loss_scale)
            )
            pieces.append(piece)
            start += _length(chunk)
        return pieces

    def outputs(self) -> dict[str, np.ndarray]:
        return self._plan.unpack(arrays.fetch(self._outputs))

    def finish(self) -> tuple[dict[str, float], bool]:
        """The metrics, and whether any gradient that was handed out has changed now that the pool is full."""
        grads, metrics = self._objective.differentiate(self._outputs, *self._inputs)
        metrics, changed = arrays.fetch((metrics, _differ(grads, self._handed_out)))
        return {name: float(value) for name, value in metrics.items()}, bool(changed)


def _length(chunk: Outputs) -> int:
    return next(iter(chunk.values())).shape[0]


@program(static=("names", "size"), holds=OUTPUTS)
def _empty_pools(names: tuple[str, ...], size: int) -> list[Outputs]:
    return [
        {name: sharding.constrain(jnp.zeros(size, jnp.float32)) for name in names} for _ in range(2)
    ]


@program(holds=OUTPUTS)
def _write(pool: Outputs, chunk: Outputs, start: Array) -> Outputs:
    return {
        name: sharding.constrain(jax.lax.dynamic_update_slice(x, chunk[name], [start]))
        for name, x in pool.items()
    }


@program(static=("size",), holds=OUTPUTS)
def _hand_out(
    grads: Outputs, handed_out: Outputs, start: Array, size: int, scale: Array
) -> tuple[Outputs, Outputs]:
    piece = {
        name: sharding.constrain(jax.lax.dynamic_slice(x, [start], [size]), "batch")
        for name, x in grads.items()
    }
    return {name: scale * x for name, x in piece.items()}, _write(handed_out, piece, start)


@program()
def _differ(true: Outputs, used: Outputs) -> Array:
    # The margin is for a GPU, where a scatter-add may round differently each time. NaN counts as a difference.
    return ~jnp.array(
        [jnp.abs(x - used[name]).max() <= 1e-6 * jnp.abs(x).max() for name, x in true.items()]
    ).all()
