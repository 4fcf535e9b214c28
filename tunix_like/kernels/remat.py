"""What a backward pass computes again, so that the forward pass need not keep it.

The two passes are separate programs, so XLA can't undo the recomputation by merging them.
"""

import functools
from typing import Any

import jax

KEPT = "kept"  # the name under which a kernel offers its results


def _worth_keeping(primitive: Any, *args: Any, **params: Any) -> bool:
    is_product = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    is_fused = "attention" in primitive.name or params.get("name") == KEPT
    return is_fused or is_product(primitive, *args, **params)


everything = functools.partial(jax.checkpoint, prevent_cse=False)
# All but products with weights, and the results of fused attention.
cheap_parts = functools.partial(everything, policy=_worth_keeping)
