"""Gradient checkpointing: what a backward pass recomputes, so that the forward need not keep it.

The two passes are separate programs, so XLA can't undo the recomputation by merging them, and
`prevent_cse` is not needed.
"""

import functools

import jax
from jax.extend.core import Primitive

# The `checkpoint_name` of the results of linear layers and attention kernels.
KEPT = "kept"


def _worth_keeping(primitive: Primitive, *args: object, **params: object) -> bool:
    """Returns whether a result is cuDNN's attention or is named `KEPT`."""
    return "attention" in primitive.name or params.get("name") == KEPT


# Wraps a function so that its backward pass recomputes all of it.
recompute_all = functools.partial(jax.checkpoint, prevent_cse=False)
# The same, except that the results of linear layers and of fused attention are kept.
recompute_cheap_parts = functools.partial(recompute_all, policy=_worth_keeping)
