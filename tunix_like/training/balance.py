"""The loss that spreads tokens over experts (Fedus et al. 2021, arXiv:2101.03961).

It is E * sum_i load_i * P_i, where load_i is the share of tokens that go to expert i of E, and
P_i is its mean probability. A forward pass finds the whole batch's load. With that fixed, the loss
is a mean over the targets, and so can be accumulated like any other.
"""

import numpy as np
from jaxtyping import Array, Float

from tunix_like.batching.packing import Plan
from tunix_like.devices import arrays
from tunix_like.models.decoder import Decoder
from tunix_like.training import passes


def expert_costs(model: Decoder, plan: Plan, coefficient: float) -> Float[Array, " experts"]:
    """Returns the factor on each expert's probability, summed over layers, in a token's loss."""
    times_chosen = []
    for micro_batch in plan.micro_batches:
        for residual in passes.source_states(model, arrays.put(micro_batch, model.mesh, "batch")):
            times_chosen.append(arrays.fetch(residual.routing)[:, 1])
    # A pair that several sequences share counts once for each, and padding does not count.
    uses = np.bincount(plan.index[plan.index >= 0], minlength=plan.output_count)
    layers = model.spec.expert_layers
    load = uses @ np.concatenate(times_chosen) / uses.sum() / len(layers)
    costs = coefficient * layers[0].experts * load / len(layers)
    return arrays.put(np.float32(costs), model.mesh)
