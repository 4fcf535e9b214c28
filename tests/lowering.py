"""Lowers the real training and decoding programs for a TPU. A dry run would compile them too, but needs libtpu."""

from dataclasses import replace

import jax
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh
from tunix_like.models.snapshot import Binding

import tunix_like as tl
from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.devices import sharding
from tunix_like.generate import cache, capacity, programs
from tunix_like.kernels.attention_options import Kernel
from tunix_like.kernels.sampling import Sampling
from tunix_like.models.decoder import Decoder, variables
from tunix_like.models.hf.load import build
from tunix_like.training import passes, tape
from tunix_like.training.readouts import LogProbsAndEntropy


def abstract_model(folder, kind, sizes, kernels=frozenset({Kernel.SPLASH, Kernel.PALLAS_DECODE})):
    """With shapes for weights, in bfloat16."""
    real = sharding.make_mesh(sizes)
    mesh = AbstractMesh(
        real.axis_sizes,
        real.axis_names,
        real.axis_types,
        abstract_device=AbstractDevice(kind, 1, "tpu"),
    )
    plain = build(folder, real, "bfloat16")
    layers = [
        replace(
            layer, mixer=replace(layer.mixer, options=replace(layer.mixer.options, kernels=kernels))
        )
        if hasattr(layer.mixer, "options")
        else layer
        for layer in plain.spec.layers
    ]
    model = Decoder(replace(plain.spec, layers=tuple(layers)), plain.source, mesh, "bfloat16")
    for variable in variables(model).values():
        shape = variable.get_value().shape
        variable.set_value(
            jax.ShapeDtypeStruct(
                shape,
                "bfloat16" if len(shape) > 1 else "float32",
                sharding=sharding.named(mesh, variable.axes, shape),
            )
        )
    return Binding(model).snapshot()


def _lower(fn, model, *arguments):
    def shaped(x):
        return jax.ShapeDtypeStruct(
            np.shape(x), x.dtype, sharding=sharding.named(model.mesh, ["batch"][: x.ndim], x.shape)
        )

    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        return (
            jax.jit(fn)
            .trace(model, *jax.tree.map(shaped, arguments))
            .lower(lowering_platforms=("tpu",))
            .as_text()
        )


def grpo_batch(rows=32, group=8, prompt=256, completion=256):
    ids = np.random.default_rng(0).integers(
        1000, size=(rows, group, prompt + completion), dtype=np.int32
    )
    ids[:, :, :prompt] = ids[:, :1, :prompt]
    mask = np.broadcast_to(
        np.arange(prompt + completion) >= prompt, (rows * group, prompt + completion)
    )
    return Sequences(ids.reshape(mask.shape), mask, np.arange(rows * group) // group)


def training_step(model, spare_bytes=8 * 2**30):
    planner = Planner(tl.TrainingConfig(), training=True)
    planner.spare_bytes = spare_bytes
    plan = planner.plan(model, grpo_batch())

    def step(model, micro):
        record, total = (
            tape.Tape(plan.recompute),
            jax.tree.map(lambda x: 0 * x.astype("float32"), model.trained),
        )
        chunks = passes.forward(model, micro, LogProbsAndEntropy(), record.run)
        passes.backward(record, model.spec, micro, chunks, total)
        return total

    return _lower(step, model, plan.micro_batches[0])


def sampling_step(model, spare_bytes=8 * 2**30):
    """A prefill, and then the decode loop."""
    sizes = capacity.choose(model, [(256, 8)] * 32, tl.RolloutConfig(), spare_bytes)
    per_slot, per_row = np.zeros(sizes.slots, np.int32), np.zeros(sizes.rows, np.int32)

    def step(model, tokens, layout, slots, seating, rules):
        prompts, own = cache.allocate_all(model, sizes)
        hidden = programs.prefill(model, tokens, layout, prompts)
        return hidden, programs.decode(model, prompts, own, slots, seating, rules, 64, 0, 0)

    tokens, zero = np.zeros(sizes.rows * 256, np.int32), np.int32(0)
    slots = programs.Slots(
        per_slot, per_slot, per_slot, per_slot > 0, np.zeros((sizes.slots, 2), np.uint32)
    )
    seating = cache.Seating(per_row, np.zeros((sizes.rows, sizes.seats), np.int32), per_slot)
    rules = programs.Rules(
        Sampling(np.float32(1), zero, np.float32(0), model.spec.vocab_size - 5),
        np.zeros(8, np.int32),
        zero,
    )
    return _lower(
        step, model, tokens, cache.Prefill(tokens, per_row, per_row, None), slots, seating, rules
    )
