"""Computes DoRA's gains ahead, for a model whose weights will not change while it is used."""

import jax
import numpy as np
from jaxtyping import Array, Float

from tunix_like.devices import sharding
from tunix_like.devices.programs import program
from tunix_like.models import lora
from tunix_like.models.decoder import Decoder
from tunix_like.models.embedding import DecoderHead, Embedder
from tunix_like.models.modules import Linear
from tunix_like.models.variables import Constant


def fix_gains(model: Decoder) -> None:
    """Stores the gains in a sampler's own copy, or each decoded token would compute all norms."""
    with sharding.using(model.mesh):
        for path, adapter in lora.adapters(model).items():
            if path == lora.EMBEDDING:
                gains = _of_table(model.embedder)
            elif path == lora.HEAD:
                gains = _of_table(model.head)
            else:
                gains = _of_linear(adapter, model.compute_dtype)
            adapter.fixed_gains = Constant(gains)


@program()
def _of_table(stage: Embedder | DecoderHead) -> jax.Array:
    return stage.gains()


@program(static=("dtype",))
def _of_linear(linear: Linear, dtype: np.dtype) -> Float[Array, " outputs"]:
    return linear.gains(linear.matrix(dtype))
