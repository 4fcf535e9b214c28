"""Gives each attention layer of a model the fused kernels that its devices have, and that pass their check there."""

import functools
import logging
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from tunix_like.devices import hosts, simulation
from tunix_like.kernels import selection
from tunix_like.kernels.attention_options import Kernel
from tunix_like.models.spec import AttentionSpec, ModelSpec


def heads_of(attention: AttentionSpec, dtype: Any) -> selection.Heads:
    return selection.Heads(
        attention.heads, attention.kv_heads, attention.head_dim, dtype.name, attention.options
    )


def choose(spec: ModelSpec, mesh: Mesh, dtype: Any) -> tuple[ModelSpec, tuple[str, ...]]:
    """The spec with its kernels, and a note on each kernel that failed. A dry run assumes that none does."""
    notes = []

    @functools.cache
    def usable(heads: selection.Heads) -> frozenset[Kernel]:
        kernels = selection.offered(heads, mesh.devices.flat[0])
        for kernel in () if simulation.current() else sorted(kernels):
            # All hosts must run the same programs, so a failure on one counts for all.
            verdicts = hosts.gather(
                functools.partial(selection.verify, kernel, heads, mesh.local_devices[0])
            )
            if failed := next((verdict for verdict in verdicts if not verdict.passed), None):
                kernels -= {kernel}
                notes.append(f"{kernel} failed its check with {heads}: {failed.finding}")
        return kernels

    layers = []
    for layer in spec.layers:
        if isinstance(layer.mixer, AttentionSpec):
            options = replace(layer.mixer.options, kernels=usable(heads_of(layer.mixer, dtype)))
            layer = replace(layer, mixer=replace(layer.mixer, options=options))
        layers.append(layer)
    for note in notes if hosts.is_first() else ():
        logging.getLogger("tunix_like").warning(
            f"{note}. The slower reference is used in its place. `tunix-like check` prints what a bug report needs."
        )
    return replace(spec, layers=tuple(layers)), tuple(notes)
