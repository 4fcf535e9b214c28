"""The parts of a layer that mix tokens. Attribute names are those of Hugging Face checkpoints."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tunix_like.kernels.delta_rule import delta_rule
from tunix_like.models.layout import LayerCache, Layout, RecurrentState, VisibleKV
from tunix_like.models.modules import Hidden, Linear, RMSNorm, Weight, rms_normalize
from tunix_like.models.rope import CosSin, apply_rope
from tunix_like.models.spec import AttentionSpec, DeltaSpec, ModelSpec
from tunix_like.models.variables import param


class Attention(nnx.Module):
    """Grouped-query attention with RoPE."""

    def __init__(self, spec: AttentionSpec, model: ModelSpec) -> None:
        self.spec = spec
        self.norm_eps = model.norm_eps
        query_width = spec.heads * spec.head_dim
        key_width = spec.kv_heads * spec.head_dim
        # The output gate comes from the queries' projection, which is then twice as wide.
        q_proj_width = 2 * query_width if spec.output_gate else query_width
        self.q_proj = Linear(model.dim, q_proj_width, ("heads", "embed"), spec.qkv_bias)
        self.o_proj = Linear(query_width, model.dim, ("embed", "heads"), spec.out_bias)
        if spec.qk_norm:
            self.q_norm = RMSNorm(spec.head_dim, model.norm_eps, model.norm_offset)
        if not spec.reuses_kv:
            self.k_proj = Linear(model.dim, key_width, ("heads", "embed"), spec.qkv_bias)
            self.v_proj = Linear(model.dim, key_width, ("heads", "embed"), spec.qkv_bias)
            if spec.qk_norm:
                self.k_norm = RMSNorm(spec.head_dim, model.norm_eps, model.norm_offset)

    def __call__(
        self, x: Hidden, layout: Layout, cos_sin: CosSin, cache: LayerCache, reused_kv: VisibleKV
    ) -> tuple[Hidden, LayerCache, VisibleKV]:
        """Returns the output, the new cache, and the keys and values that were attended to."""
        spec = self.spec
        projected = self.q_proj(x).reshape(len(x), spec.heads, -1)
        q, gate = jnp.split(projected, [spec.head_dim], -1)
        if spec.qk_norm:
            q = self.q_norm(q)
        q = apply_rope(q, cos_sin)

        if spec.reuses_kv:
            kv = reused_kv
            cache = None
        else:
            k = self.k_proj(x).reshape(len(x), spec.kv_heads, spec.head_dim)
            v = self.v_proj(x).reshape(k.shape)
            if spec.qk_norm:
                k = self.k_norm(k)
            k = apply_rope(k, cos_sin)
            if spec.value_norm:
                v = rms_normalize(v, self.norm_eps).astype(v.dtype)
            kv, cache = layout.update_cache(k, v, spec, cache)

        output = layout.attend(q, kv, spec)
        if spec.output_gate:
            output = output * jax.nn.sigmoid(gate)
        return self.o_proj(output.reshape(len(x), -1)), cache, kv


class GatedDeltaNet(nnx.Module):
    """Qwen3.5's recurrent layer: a short causal convolution, and then the gated delta rule."""

    def __init__(self, spec: DeltaSpec, model: ModelSpec) -> None:
        self.spec = spec
        value_width = spec.value_heads * spec.value_dim
        self.in_proj_qkv = Linear(model.dim, spec.mixed_width, ("heads", "embed"))
        self.in_proj_z = Linear(model.dim, value_width, ("heads", "embed"))
        self.in_proj_a = Linear(model.dim, spec.value_heads, (None, "embed"))
        self.in_proj_b = Linear(model.dim, spec.value_heads, (None, "embed"))
        self.conv1d = Weight((spec.mixed_width, 1, spec.conv_width), (None, None, None))
        self.A_log = param((spec.value_heads,), (None,))
        self.dt_bias = param((spec.value_heads,), (None,))
        self.norm = RMSNorm(spec.value_dim, model.norm_eps)
        self.out_proj = Linear(value_width, model.dim, ("embed", "heads"))

    def __call__(self, x: Hidden, layout: Layout, cache: LayerCache) -> tuple[Hidden, LayerCache]:
        a = self.in_proj_a(x).astype(jnp.float32)
        b = self.in_proj_b(x).astype(jnp.float32)
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        inputs = [self.in_proj_qkv(x), log_decay, jax.nn.sigmoid(b)]
        output, cache = layout.scan(self._recurrence, inputs, self.spec, cache)
        gated = self.norm(output).reshape(len(x), -1) * jax.nn.silu(self.in_proj_z(x))
        return self.out_proj(gated), cache

    def _recurrence(
        self, inputs: list[Array], lengths: Int[Array, " sequences"], state: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        spec = self.spec
        qkv, log_decay, beta = inputs
        sequences, width, _ = qkv.shape

        history = jnp.concatenate([state.conv_inputs, qkv], 1)
        taps = self.conv1d.weight[...].astype(jnp.float32)
        convolved = sum(history[:, i : i + width] * taps[:, 0, i] for i in range(spec.conv_width))
        key_width = spec.key_heads * spec.key_dim
        q, k, v = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], -1)
        q = self._unit_heads(q) * spec.key_dim**-0.5
        k = self._unit_heads(k)
        v = v.reshape(sequences, width, spec.value_heads, -1)

        # Padding neither decays the state nor writes to it.
        is_token = jnp.arange(width)[:, None] < lengths[:, None, None]
        log_decay = jnp.where(is_token, log_decay, 0)
        beta = jnp.where(is_token, beta, 0)
        output, matrix = delta_rule(q, k, v, log_decay, beta, state.matrix)

        latest = lengths[:, None] + jnp.arange(spec.conv_width - 1)
        conv_inputs = jnp.take_along_axis(history, latest[..., None], 1)
        return output.astype(history.dtype), RecurrentState(conv_inputs, matrix)

    def _unit_heads(
        self, x: Float[Array, "sequences width features"]
    ) -> Float[Array, "sequences width value_heads key_dim"]:
        """Scales each head to length 1, and repeats it for the value heads that share it."""
        x = x.reshape(*x.shape[:2], self.spec.key_heads, -1)
        x = x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
        return x.repeat(self.spec.value_heads // self.spec.key_heads, 2)
