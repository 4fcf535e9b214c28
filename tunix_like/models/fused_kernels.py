"""Gives each attention layer the fused kernels that its devices have and that pass their check."""

import functools
import logging
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from tunix_like.devices import hosts, simulation
from tunix_like.kernels import selection
from tunix_like.kernels.attention_options import Kernel
from tunix_like.models.spec import AttentionSpec, ModelSpec


def heads_of(attention: AttentionSpec, dtype: np.dtype) -> selection.Heads:
    return selection.Heads(
        attention.heads, attention.kv_heads, attention.head_dim, dtype.name, attention.options
    )


def choose(spec: ModelSpec, mesh: Mesh, dtype: np.dtype) -> tuple[ModelSpec, tuple[str, ...]]:
    """Returns the spec with its kernels, and a note on each kernel that failed its check."""
    notes = []

    @functools.cache
    def usable_kernels(heads: selection.Heads) -> frozenset[Kernel]:
        kernels = selection.offered(heads, mesh.devices.flat[0])
        if simulation.current():  # A dry run can't check them, and assumes that they pass.
            return kernels
        for kernel in sorted(kernels):
            # All hosts must run the same programs, so a failure on one counts for all.
            verify = functools.partial(selection.verify, kernel, heads, mesh.local_devices[0])
            failures = [verdict for verdict in hosts.gather(verify) if not verdict.passed]
            if failures:
                kernels -= {kernel}
                notes.append(f"{kernel} failed its check with {heads}: {failures[0].finding}")
        return kernels

    layers = []
    for layer in spec.layers:
        if isinstance(layer.mixer, AttentionSpec):
            kernels = usable_kernels(heads_of(layer.mixer, dtype))
            options = replace(layer.mixer.options, kernels=kernels)
            layer = replace(layer, mixer=replace(layer.mixer, options=options))
        layers.append(layer)
    if hosts.is_first():
        for note in notes:
            logging.getLogger("tunix_like").warning(
                f"{note}. The slower reference is used in its place. "
                "`tunix-like check` prints what a bug report needs."
            )
    return replace(spec, layers=tuple(layers)), tuple(notes)
