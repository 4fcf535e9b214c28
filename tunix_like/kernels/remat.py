"""What a backward pass computes again, so that the forward pass need not keep it.

The two passes are separate programs, so XLA can't undo the recomputation by merging them.
"""

import functools
from typing import Any

import jax


def _worth_keeping(primitive: Any, *args: Any, **params: Any) -> bool:
    is_product = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    return "attention" in primitive.name or is_product(primitive, *args, **params)


everything = functools.partial(jax.checkpoint, prevent_cse=False)
# All but products with weights, and the results of fused attention.
cheap_parts = functools.partial(everything, policy=_worth_keeping)
