"""The gated delta rule: S <- decay S, then S <- S + beta k (v - S^T k)^T, and the output is S^T q. All in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tunix_like.kernels.matmul import contract

CHUNK = 32


def delta_rule(
    q: Float[Array, "b t n k"],
    k: Float[Array, "b t n k"],
    v: Float[Array, "b t n v"],
    log_decay: Float[Array, "b t n"],
    beta: Float[Array, "b t n"],
    state: Float[Array, "b n k v"],
) -> tuple[Float[Array, "b t n v"], Float[Array, "b n k v"]]:
    """`t` is 1, or a multiple of `CHUNK`. A token whose `log_decay` and `beta` are 0 leaves the state alone."""
    if q.shape[1] == 1:
        state = state * jnp.exp(log_decay[:, 0, :, None, None])
        change = beta[:, 0, :, None] * (v[:, 0] - (state * k[:, 0, :, :, None]).sum(2))
        state = state + k[:, 0, :, :, None] * change[:, :, None]
        return (state * q[:, 0, :, :, None]).sum(2)[:, None], state

    def chunks(x: Array) -> Array:  # [chunks, b, n, CHUNK, ...]
        return jnp.moveaxis(x.reshape(len(x), -1, CHUNK, *x.shape[2:]), (1, 2), (0, 3))

    shape = v.shape
    q, k, v, beta, total = (
        chunks(q),
        chunks(k),
        chunks(v),
        chunks(beta)[..., None],
        jnp.cumsum(chunks(log_decay), -1),
    )
    between = jnp.exp(
        jnp.where(jnp.tri(CHUNK, dtype=bool), total[..., None] - total[..., None, :], -jnp.inf)
    )
    since_start, until_end = jnp.exp(total)[..., None], jnp.exp(total[..., -1:] - total)[..., None]
    # Within a chunk, each token's change depends on those before it. That is a triangular system, solved for all
    # chunks at once, apart from the term in the state that the chunk starts with.
    system = beta * contract("...ik,...jk->...ij", k, k) * between
    sides = jnp.concatenate([beta * v, beta * k * since_start], -1)
    solved = contract("...ij,...jk->...ik", _invert(system), sides)
    reading = contract("...ik,...jk->...ij", q, k) * between

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        own, from_state, reading, q, k, decay = chunk
        changes = own - contract("bnik,bnkv->bniv", from_state, state)
        out = contract("bnik,bnkv->bniv", q, state) + contract("bnij,bnjv->bniv", reading, changes)
        return decay * state + contract("bnik,bniv->bnkv", k, changes), out

    inputs = (
        *jnp.split(solved, [shape[-1]], -1),
        reading,
        q * since_start,
        k * until_end,
        since_start[..., -1:, :],
    )
    state, out = jax.lax.scan(advance, state, inputs)
    return jnp.moveaxis(out, (0, 3), (1, 2)).reshape(shape), state


def _invert(system: Array) -> Array:
    """(I + the part of `system` below its diagonal)^-1, from diagonal blocks that double in size.

    `triangular_solve` would do, but on a CPU with few cores two of its calls can wait for each other's threads.
    """
    index, inverse = np.arange(CHUNK), jnp.broadcast_to(jnp.eye(CHUNK), system.shape)
    for level in range(CHUNK.bit_length() - 1):
        block = index >> level
        below = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), system, 0)
        if level:
            below = contract(
                "...ij,...jk->...ik", contract("...ij,...jk->...ik", inverse, below), inverse
            )
        inverse = inverse - below
    return inverse
