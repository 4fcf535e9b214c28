"""The parts of a layer that mix tokens. Attribute names are those of Hugging Face checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from tunix_like.kernels.delta_rule import delta_rule
from tunix_like.models.layout import Layout, Recurrent
from tunix_like.models.modules import Linear, RMSNorm, Tokens, Weight, normalize
from tunix_like.models.rope import rotate
from tunix_like.models.spec import AttentionSpec, DeltaSpec, ModelSpec


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, model: ModelSpec) -> None:
        self.spec, self.eps = spec, model.norm_eps
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(
            model.dim, queries * (1 + spec.output_gate), ("heads", "embed"), spec.qkv_bias
        )
        self.o_proj = Linear(queries, model.dim, ("embed", "heads"), spec.out_bias)
        if spec.qk_norm:
            self.q_norm = RMSNorm(spec.head_dim, model.norm_eps, model.norm_offset)
        if not spec.borrows:
            self.k_proj = Linear(model.dim, keys, ("heads", "embed"), spec.qkv_bias)
            self.v_proj = Linear(model.dim, keys, ("heads", "embed"), spec.qkv_bias)
            if spec.qk_norm:
                self.k_norm = RMSNorm(spec.head_dim, model.norm_eps, model.norm_offset)

    def __call__(
        self, x: Tokens, layout: Layout, turns: Array, state: Any, memory: Any
    ) -> tuple[Tokens, Any, Any]:
        spec = self.spec
        q, gate = jnp.split(self.q_proj(x).reshape(len(x), spec.heads, -1), [spec.head_dim], -1)
        q = rotate(self.q_norm(q) if spec.qk_norm else q, turns)
        if not spec.borrows:
            k, v = (
                project(x).reshape(len(x), -1, spec.head_dim)
                for project in (self.k_proj, self.v_proj)
            )
            k = rotate(self.k_norm(k) if spec.qk_norm else k, turns)
            memory, state = layout.remember(
                k, normalize(v, self.eps).astype(v.dtype) if spec.value_norm else v, spec, state
            )
        out = layout.attend(q, memory, spec)
        out = out * jax.nn.sigmoid(gate) if spec.output_gate else out
        return self.o_proj(out.reshape(len(x), -1)), state if not spec.borrows else None, memory


class GatedDelta(nnx.Module):
    def __init__(self, spec: DeltaSpec, model: ModelSpec) -> None:
        self.spec, values = spec, spec.value_heads * spec.value_dim
        self.in_proj_qkv = Linear(model.dim, spec.channels, ("heads", "embed"))
        self.in_proj_z = Linear(model.dim, values, ("heads", "embed"))
        self.in_proj_a = Linear(model.dim, spec.value_heads, (None, "embed"))
        self.in_proj_b = Linear(model.dim, spec.value_heads, (None, "embed"))
        self.conv1d = Weight((spec.channels, 1, spec.conv_width), (None, None, None))
        self.A_log, self.dt_bias = (Weight((spec.value_heads,), (None,)).weight for _ in range(2))
        self.norm = RMSNorm(spec.value_dim, model.norm_eps)
        self.out_proj = Linear(values, model.dim, ("embed", "heads"))

    def __call__(
        self, x: Tokens, layout: Layout, turns: None, state: Any, memory: None
    ) -> tuple[Tokens, Any, None]:
        a, b = (project(x).astype(jnp.float32) for project in (self.in_proj_a, self.in_proj_b))
        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        out, state = layout.recur(
            self._along, [self.in_proj_qkv(x), log_decay, jax.nn.sigmoid(b)], self.spec, state
        )
        return (
            self.out_proj(self.norm(out).reshape(len(x), -1) * jax.nn.silu(self.in_proj_z(x))),
            state,
            None,
        )

    def _along(
        self, inputs: list[Array], lengths: Array, state: Recurrent
    ) -> tuple[Array, Recurrent]:
        spec, (rows, width, _) = self.spec, inputs[0].shape
        history, taps = (
            jnp.concatenate([state.recent, inputs[0]], 1),
            self.conv1d.weight[...].astype(jnp.float32),
        )
        mixed = jax.nn.silu(
            sum(history[:, i : i + width] * taps[:, 0, i] for i in range(spec.conv_width))
        )
        q, k, v = jnp.split(
            mixed, [spec.key_heads * spec.key_dim, 2 * spec.key_heads * spec.key_dim], -1
        )

        def unit(x: Array) -> Array:
            x = x.reshape(rows, width, spec.key_heads, -1)
            return (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(
                spec.value_heads // spec.key_heads, 2
            )

        log_decay, beta = (
            jnp.where(jnp.arange(width)[:, None] < lengths[:, None, None], gate, 0)
            for gate in inputs[1:]
        )
        v = v.reshape(rows, width, spec.value_heads, -1)
        out, matrix = delta_rule(
            unit(q) * spec.key_dim**-0.5, unit(k), v, log_decay, beta, state.matrix
        )
        latest = (lengths[:, None] + jnp.arange(spec.conv_width - 1))[..., None]
        return out.astype(history.dtype), Recurrent(jnp.take_along_axis(history, latest, 1), matrix)
