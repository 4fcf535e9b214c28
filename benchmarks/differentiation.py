"""Times three ways to get a micro-batch's gradient. Run each in a process of its own.

tape   what training uses: `jax.vjp` within each stage's program, chained by `Tape`
vjp    one `jax.vjp` over the whole model, whose layers are jitted
scan   one program, which scans over the stacked layers
"""

import resource
import statistics
import time
from typing import Literal

import jax
import jax.numpy as jnp
import jsonargparse
import numpy as np

import tunix_like as tl
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.devices import arrays, sharding
from tunix_like.models._stages import Tape, call_compiled
from tunix_like.models.language_model import call_inline
from tunix_like.models.layers import LayerInputs
from tunix_like.training import passes
from tunix_like.training.readouts import LogProbs


def with_tape(model, micro_batch):
    weights = {name: variable.get_value() for name, variable in model.variables().items()}
    totals = jax.tree.map(jnp.zeros_like, weights)

    def accumulate():
        tape = Tape(weights, totals, recompute=False)
        outputs = passes.forward(model, micro_batch, LogProbs(), tape)
        tape.backward(outputs, jax.tree.map(jnp.ones_like, outputs))
        return totals

    return accumulate


def total_log_prob(outputs):
    return sum(chunk["log_probs"].sum() for chunk in outputs)


def accumulating(gradient, weights):
    """Returns a function that adds `gradient(weights)` to a total, as each micro-batch must."""
    add = jax.jit(lambda a, b: jax.tree.map(jnp.add, a, b), donate_argnums=0)
    totals = [jax.tree.map(jnp.zeros_like, weights)]

    def accumulate():
        totals[0] = add(totals[0], gradient(weights))
        return totals

    return accumulate


def with_vjp(model, micro_batch):
    def loss(model):
        return total_log_prob(passes.forward(model, micro_batch, LogProbs(), call_compiled))

    return accumulating(jax.grad(loss), model)


def with_scan(model, micro_batch):
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *model.layers)
    rope = model.spec.layers[0].mixer.rope

    def loss(weights, micro_batch):
        embedder, layers, head = weights
        layout = micro_batch.layout
        inputs = LayerInputs(layout, rope.cos_sin(layout.positions), None, None)
        residual, _ = embedder(micro_batch.tokens)
        residual, _ = jax.lax.scan(
            lambda x, layer: (call_inline(layer, x, inputs, None).residual, None), residual, layers
        )
        chunks = micro_batch.chunks
        return total_log_prob(LogProbs()(head, residual.x[c.sources], c.targets) for c in chunks)

    gradient = jax.jit(jax.grad(loss))
    return accumulating(lambda w: gradient(w, micro_batch), (model.embedder, stacked, model.head))


def main(way: Literal["tape", "vjp", "scan"], model: str = "HuggingFaceTB/SmolLM2-135M"):
    """Prints the seconds of the first and of a later micro-batch of 1,024 tokens."""
    jax.config.update("jax_enable_compilation_cache", False)
    tl.configure_process()
    loaded, _ = tl.load(model, mesh={"fsdp": 1})
    ids = np.random.default_rng(0).integers(2, loaded.vocab_size, (4, 257), np.int32)
    sequences = Sequences(ids, np.broadcast_to(np.arange(257) > 0, ids.shape), np.arange(4))
    (micro_batch,) = Planner().plan(loaded, sequences).micro_batches
    with sharding.using(loaded.mesh):
        make = {"tape": with_tape, "vjp": with_vjp, "scan": with_scan}[way]
        accumulate = make(loaded, arrays.put(micro_batch, loaded.mesh, "batch"))
        seconds = []
        for _ in range(4):
            began = time.perf_counter()
            jax.block_until_ready(accumulate())
            seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    later = statistics.median(seconds[1:])
    print(f"{way}: first {seconds[0]:.2f} s, then {later:.2f} s, {peak:.1f} GiB")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
