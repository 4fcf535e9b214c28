"""What a backward pass computes again, so that the forward pass need not keep it.

The two passes are separate programs, so XLA can't undo the recomputation by merging them.
"""

import functools
from typing import Any

import jax

KEPT = "kept"  # the name under which a linear layer or a kernel offers its results


def _worth_keeping(primitive: Any, *args: Any, **params: Any) -> bool:
    return "attention" in primitive.name or params.get("name") == KEPT


everything = functools.partial(jax.checkpoint, prevent_cse=False)
# All but the results of linear layers and of fused attention.
cheap_parts = functools.partial(everything, policy=_worth_keeping)
