"""The stages before and after a decoder's layers: the embedding and the head.

Each refers to the decoder's own modules, and so a tied weight can be in both.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tunix_like.devices.sharding import constrain
from tunix_like.kernels.matmul import einsum, einsum_float32, project
from tunix_like.models.dropout import Dropout
from tunix_like.models.language_model import Residual
from tunix_like.models.low_rank import LowRank
from tunix_like.models.modules import Hidden, Linear, RMSNorm, TokenRows
from tunix_like.models.spec import ModelSpec

STATIC = {"static": True}

LayerEmbedding = Float[Array, "tokens layer_input_dim"]


@jax.custom_vjp
def _look_up(table: Float[Array, "vocab dim"], tokens: Int[Array, " tokens"]) -> Hidden:
    """Returns `table[tokens]`. A frequent token's many gradients are summed in float32."""
    # Each device looks up its own slice of the features. They then exchange those for tokens.
    return constrain(table.at[tokens].get(mode="promise_in_bounds"), "replica", "embed")


def _look_up_backward(saved: tuple[Array, Array], gradient: Hidden) -> tuple[Array, None]:
    table, tokens = saved
    gradient = constrain(gradient.astype(jnp.float32), "replica", "embed")
    total = jnp.zeros(table.shape, jnp.float32).at[tokens].add(gradient, mode="promise_in_bounds")
    return total.astype(table.dtype), None


_look_up.defvjp(lambda table, tokens: (_look_up(table, tokens), (table, tokens)), _look_up_backward)


class PerLayerEmbedding(NamedTuple):
    """The modules from which Gemma 4 makes one more embedding of each token for each layer."""

    table: Linear
    projection: Linear
    norm: RMSNorm


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Embedder:
    """Turns token ids into the start of the residual stream."""

    table: Linear
    trained_rows: TokenRows | None
    per_layer: PerLayerEmbedding | None
    spec: ModelSpec = field(metadata=STATIC)
    dtype: np.dtype = field(metadata=STATIC)

    def __call__(
        self, tokens: Int[Array, " tokens"]
    ) -> tuple[Residual, list[LayerEmbedding] | list[None]]:
        """Returns the residual stream, and each layer's own embedding if the model has those."""
        x = _look_up(self.table.weight[...], tokens)
        if self.trained_rows is not None:
            x = x + self.trained_rows.embeddings(tokens)
        if self.table.is_adapted:
            down, up = self.table.factors()
            low_rank = _look_up(up, tokens).astype(self.dtype) * self.table.lora_scale
            x = x + einsum("tr,rd->td", low_rank, down.astype(self.dtype))
        if self.table.lora_magnitude is not None:
            x = x * self.gains()
        x = x.astype(self.dtype) * self.spec.embedding_scale

        routing = None
        if self.spec.expert_layers:
            shape = (len(tokens), 2, self.spec.expert_layers[0].experts)
            routing = constrain(jnp.zeros(shape, jnp.float32), "batch")
        return Residual(constrain(x, "batch"), routing), self._layer_embeddings(tokens, x)

    def gains(self) -> Float[Array, " dim"]:
        """Returns DoRA's factor for each feature."""
        return self.table.gains(_whole_table(self.table, self.trained_rows), by_column=True)

    def _layer_embeddings(
        self, tokens: Int[Array, " tokens"], x: Hidden
    ) -> list[LayerEmbedding] | list[None]:
        spec = self.spec
        if self.per_layer is None:
            return [None] * len(spec.layers)
        shape = (len(tokens), len(spec.layers), spec.layer_input_dim)
        projected = (self.per_layer.projection(x) * spec.dim**-0.5).reshape(shape)
        looked_up = _look_up(self.per_layer.table.weight[...], tokens).astype(self.dtype)
        looked_up = (looked_up * spec.layer_input_dim**0.5).reshape(shape)
        embeddings = (self.per_layer.norm(projected) + looked_up) * 0.5**0.5
        return [constrain(embeddings[:, i], "batch") for i in range(len(spec.layers))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DecoderHead:
    """The final norm, and then the projection to logits or to a single score."""

    norm: RMSNorm
    table: Linear
    trained_rows: TokenRows | None = None
    logit_cap: float | None = field(default=None, metadata=STATIC)
    own_adapter: LowRank | None = None  # If the table is the embedding's, but its adapter is not.
    dropout: Dropout | None = None

    @property
    def adapter(self) -> LowRank:
        return self.table if self.own_adapter is None else self.own_adapter

    def __call__(self, x: Hidden) -> Float[Array, "tokens outputs"]:
        return self.project(self.norm(x))

    def project(self, hidden: Hidden) -> Float[Array, "tokens outputs"]:
        """Takes hidden states after the final norm. The result is float32."""
        logits = project(hidden, self.table.matrix(hidden.dtype), einsum_float32)
        logits = constrain(logits, "batch", "vocab")
        if self.trained_rows is not None:
            logits = logits + self.trained_rows.logits(hidden, logits.shape[1])
            logits = constrain(logits, "batch", "vocab")
        if self.adapter.lora_B is not None:
            low_rank = self.adapter.project_down(hidden, self.dropout)
            up = self.adapter.lora_B[...].astype(hidden.dtype)
            logits = constrain(logits + einsum_float32("tr,vr->tv", low_rank, up), "batch", "vocab")
        if self.adapter.lora_magnitude is not None:
            logits = logits * self.gains()
        if self.logit_cap:
            logits = self.logit_cap * jnp.tanh(logits / self.logit_cap)
        return logits

    def gains(self) -> Float[Array, " vocab"]:
        """Returns DoRA's factor for each logit."""
        return self.adapter.gains(_whole_table(self.table, self.trained_rows))


def _whole_table(table: Linear, trained_rows: TokenRows | None) -> Float[Array, "vocab dim"]:
    weight = table.weight.get_value()
    return weight if trained_rows is None else trained_rows.added_to(weight)
