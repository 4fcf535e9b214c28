"""The loss that spreads tokens over experts: E sum_i load_i P_i (Fedus et al. 2021, arXiv:2101.03961).

The load is the whole batch's, found by a forward pass. With that fixed, the loss is a mean over the scored tokens.
"""

import numpy as np
from jaxtyping import Array, Float

from tunix_like.batching.packing import Plan
from tunix_like.devices import arrays
from tunix_like.models.snapshot import Snapshot
from tunix_like.training import passes


def expert_prices(model: Snapshot, plan: Plan, coefficient: float) -> Float[Array, " e"]:
    """What a token pays for each expert's probability, summed over the layers."""
    layers, uses = (
        model.spec.expert_layers,
        np.bincount(plan.index[plan.index >= 0], minlength=plan.pool_size),
    )
    chosen = []
    for micro in (arrays.put(micro, model.mesh, "batch") for micro in plan.micro_batches):
        chosen += [arrays.fetch(one["routing"])[:, 1] for one in passes.states(model, micro)]
    load = uses @ np.concatenate(chosen) / uses.sum() / len(layers)
    return arrays.put(np.float32(coefficient * layers[0].experts * load / len(layers)), model.mesh)
