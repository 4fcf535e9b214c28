"""Checks what a user's loss returns."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxtyping import Array

from tunix_like.errors import require


def checked_loss(
    result: Any, shape: tuple[int, ...], name: str, further_shapes: Collection[tuple[int, ...]] = ()
) -> tuple[Array, Mapping[str, Any]]:
    """Returns the values and the metrics of a loss, which may have left out the metrics.

    Args:
        shape: The batch's `[B, T]`.
        name: The name of the function, for the error.
        further_shapes: Shapes that are allowed beside a scalar, `[B]` and `[B, T]`.
    """
    has_metrics = isinstance(result, tuple) and len(result) == 2
    values, metrics = result if has_metrics else (result, {})
    given_shape = getattr(values, "shape", None)
    require(
        given_shape in ((), shape[:1], shape, *further_shapes) and isinstance(metrics, Mapping),
        f"{name} must give a loss that is a scalar or has shape [B] or [B, T], here {shape}, "
        "and may give a dict of metrics with it. "
        f"It gave {type(values).__name__ if given_shape is None else given_shape}.",
    )
    return values, metrics


def per_pair_shapes(sequence_count: int) -> list[tuple[int, ...]]:
    """Returns the shape of a value for each pair of sequences, if they come in pairs."""
    return [] if sequence_count % 2 else [(sequence_count // 2,)]
