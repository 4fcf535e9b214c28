"""The gated delta rule, a linear attention (Yang et al. 2024, arXiv:2412.06464), in float32.

Each head has a state matrix S of shape [k, v]. For each token in turn:

    S      <- exp(log_decay) * S
    delta   = beta * (value - S^T key)
    S      <- S + key delta^T
    output  = S^T query

Shapes: b sequences, t tokens, n heads, k key size, v value size, c tokens in a chunk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tunix_like.kernels.matmul import einsum

CHUNK = 32


class _Chunk(NamedTuple):
    """The terms of one chunk that don't depend on the state S with which the chunk starts.

    The chunk's deltas are `deltas_from_values - delta_keys @ S`.
    """

    deltas_from_values: Float[Array, "b n c v"]
    delta_keys: Float[Array, "b n c k"]
    scores: Float[Array, "b n c c"]  # query i . key j, decayed from j to i; 0 where j > i
    queries: Float[Array, "b n c k"]  # decayed from the chunk's start
    keys: Float[Array, "b n c k"]  # decayed to the chunk's end
    decay: Float[Array, "b n 1 1"]  # over the whole chunk


def delta_rule(
    q: Float[Array, "b t n k"],
    k: Float[Array, "b t n k"],
    v: Float[Array, "b t n v"],
    log_decay: Float[Array, "b t n"],
    beta: Float[Array, "b t n"],
    state: Float[Array, "b n k v"],
) -> tuple[Float[Array, "b t n v"], Float[Array, "b n k v"]]:
    """Runs the recurrence from `state`, and returns the outputs and the final state.

    The length t is 1, or a multiple of `CHUNK`. A token whose `log_decay` and `beta` are 0 leaves
    the state alone, and so can serve as padding.
    """
    if q.shape[1] == 1:
        return _one_token(q, k, v, log_decay, beta, state)
    state, out = jax.lax.scan(_apply_chunk, state, _prepare_chunks(q, k, v, log_decay, beta))
    return jnp.moveaxis(out, (0, 3), (1, 2)).reshape(v.shape), state


def _one_token(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """Takes one step of the recurrence, as the module's docstring writes it."""
    state = state * jnp.exp(log_decay[:, 0, :, None, None])
    delta = beta[:, 0, :, None] * (v[:, 0] - (state * k[:, 0, :, :, None]).sum(2))
    state = state + k[:, 0, :, :, None] * delta[:, :, None]
    out = (state * q[:, 0, :, :, None]).sum(2)
    return out[:, None], state


def _split_into_chunks(x: Float[Array, "b t n ..."]) -> Float[Array, "chunks b n c ..."]:
    return jnp.moveaxis(x.reshape(len(x), -1, CHUNK, *x.shape[2:]), (1, 2), (0, 3))


def _prepare_chunks(q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> _Chunk:
    """Computes the terms of all chunks in parallel. Each result has a leading axis of chunks."""
    q = _split_into_chunks(q)
    k = _split_into_chunks(k)
    v = _split_into_chunks(v)
    beta = _split_into_chunks(beta)[..., None]
    cumulative = jnp.cumsum(_split_into_chunks(log_decay), -1)  # the log of the decay so far

    is_causal = jnp.tri(CHUNK, dtype=bool)
    log_decay_between = cumulative[..., None] - cumulative[..., None, :]  # [i, j]: from j to i
    decay_between = jnp.exp(jnp.where(is_causal, log_decay_between, -jnp.inf))
    decay_from_start = jnp.exp(cumulative)[..., None]
    decay_to_end = jnp.exp(cumulative[..., -1:] - cumulative)[..., None]

    # Within a chunk, each token's delta depends on those before it. That is a triangular system,
    #     (I + A) deltas = beta * v - (beta * k * decay_from_start) S,
    # where A is `coupling` below its diagonal. S is not known yet, so each term is solved apart.
    coupling = beta * einsum("...ik,...jk->...ij", k, k) * decay_between
    right_sides = jnp.concatenate([beta * v, beta * k * decay_from_start], -1)
    solutions = _matmul(_invert_unit_lower_triangular(coupling), right_sides)
    scores = einsum("...ik,...jk->...ij", q, k) * decay_between
    deltas_from_values, delta_keys = jnp.split(solutions, [v.shape[-1]], -1)
    return _Chunk(
        deltas_from_values=deltas_from_values,
        delta_keys=delta_keys,
        scores=scores,
        queries=q * decay_from_start,
        keys=k * decay_to_end,
        decay=decay_from_start[..., -1:, :],
    )


def _apply_chunk(
    state: Float[Array, "b n k v"], chunk: _Chunk
) -> tuple[Float[Array, "b n k v"], Float[Array, "b n c v"]]:
    """Returns the state after a chunk, and the chunk's outputs."""
    deltas = chunk.deltas_from_values - einsum("bnik,bnkv->bniv", chunk.delta_keys, state)
    out_from_state = einsum("bnik,bnkv->bniv", chunk.queries, state)
    out = out_from_state + einsum("bnij,bnjv->bniv", chunk.scores, deltas)
    new_state = chunk.decay * state + einsum("bnik,bniv->bnkv", chunk.keys, deltas)
    return new_state, out


def _invert_unit_lower_triangular(matrix: Float[Array, "... c c"]) -> Float[Array, "... c c"]:
    """Returns (I + the part of `matrix` below its diagonal)^-1.

    It starts from the inverses of the 1 x 1 diagonal blocks, and doubles their size at each level:

        [A 0]^-1   [ A^-1         0   ]
        [C B]    = [-B^-1 C A^-1  B^-1]

    `triangular_solve` would do, but on a CPU with few cores two of its calls can wait for each
    other's threads.
    """
    index = np.arange(CHUNK)
    inverse = jnp.broadcast_to(jnp.eye(CHUNK), matrix.shape)
    for level in range(CHUNK.bit_length() - 1):
        block = index >> level
        in_corner = (block[:, None] == block + 1) & (block % 2 == 0)
        corners = jnp.where(in_corner, matrix, 0)  # C, for each pair of blocks
        if level > 0:  # at level 0, A and B are 1
            corners = _matmul(_matmul(inverse, corners), inverse)
        inverse = inverse - corners
    return inverse


def _matmul(a: Array, b: Array) -> Array:
    return einsum("...ij,...jk->...ik", a, b)
