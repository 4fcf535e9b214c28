"""Lowers the real training and decoding programs for a TPU.

A dry run would compile them too, but it needs libtpu.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh

import tunix_like as tl
from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.devices import sharding
from tunix_like.generate import capacity, kv_cache, programs
from tunix_like.generate.draw import SamplingParams
from tunix_like.kernels.attention_options import Kernel
from tunix_like.models import trainable
from tunix_like.models._stages import Tape
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.load import build
from tunix_like.training import passes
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
    for variable in model.variables().values():
        shape = variable.get_value().shape
        variable.set_value(
            jax.ShapeDtypeStruct(
                shape,
                "bfloat16" if len(shape) > 1 else "float32",
                sharding=sharding.named(mesh, variable.logical_axes, shape),
            )
        )
    return model


def _lower(fn, model, *arguments):
    def shaped(x):
        return jax.ShapeDtypeStruct(
            np.shape(x), x.dtype, sharding=sharding.named(model.mesh, ["batch"][: x.ndim], x.shape)
        )

    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        return (
            jax.jit(fn)
            .trace(model.without_source(), *jax.tree.map(shaped, arguments))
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
    names = trainable.trained_names(model)
    planner = Planner(tl.TrainingConfig(), names)
    planner.spare_bytes = spare_bytes
    plan = planner.plan(model, grpo_batch())

    def step(model, micro_batch):
        variables = model.variables()
        trained = {name: variables[name].get_value() for name in names}
        totals = {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in trained.items()}
        tape = Tape(trained, totals, plan.recompute)
        outputs = passes.forward(model, micro_batch, LogProbsAndEntropy(), tape)
        tape.backward(outputs, outputs)
        return totals

    return _lower(step, model, plan.micro_batches[0])


def sampling_step(model, spare_bytes=8 * 2**30):
    """A prefill, and then the decode loop."""
    config = tl.RolloutConfig()
    sizes = capacity.choose(model, [(256, 8)] * 32, config, spare_bytes)

    def step(model, tokens, layout, slots, sharing, params):
        prompts = kv_cache.allocate(model, sizes.entries, sizes.entry_width)
        completions = kv_cache.allocate(model, sizes.slots, sizes.slot_width)
        hidden, prompts = programs.prefill(model, tokens, layout, prompts)
        decoded = programs.decode(model, prompts, completions, slots, sharing, params, 64, 0, 0)
        return hidden, decoded

    per_slot = np.zeros(sizes.slots, np.int32)
    per_entry = np.zeros(sizes.entries, np.int32)
    tokens = np.zeros(sizes.entries * 256, np.int32)
    seeds = np.zeros((sizes.slots, 2), np.uint32)
    cells = np.zeros((sizes.entries, sizes.group_size), np.int32)
    return _lower(
        step,
        model,
        tokens,
        kv_cache.Prefill(tokens, per_entry, per_entry, None),
        programs.Slots(per_slot, per_slot, per_slot, per_slot > 0, seeds),
        kv_cache.PromptSharing(per_entry, cells, per_slot),
        SamplingParams.of(config, model.vocab_size - 5),
    )
