"""A grouped matmul for a mixture of experts, which drops no token.

An assignment is a pair of a token and one of its chosen experts. The assignments are sorted by
expert into blocks of one size, and each block is multiplied by its own expert's weights alone. So
the work follows the number of active experts.

Shapes: t tokens, d model width, a active experts for each token, e experts, f an expert's width.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.kernels.matmul import einsum
from tunix_like.shapes import bucket, floor_power_of_two


class _Dispatch(NamedTuple):
    """Where the assignments lie in the blocks. A slot is one place in a block.

    An index that is out of range marks an assignment without a slot, or a slot without a token.
    """

    slot_of_assignment: Int[Array, " t*a"]
    token_of_slot: Int[Array, " slots"]
    expert_of_block: Int[Array, " blocks"]
    block_ends: Int[Array, " e+1"]  # one past each expert's last block


def routed(
    x: Float[Array, "t d"],
    chosen: Int[Array, "t a"],
    shares: Float[Array, "t a"],
    weights: tuple[Float[Array, "e f d"], Float[Array, "e f d"], Float[Array, "e d f"]],
    activation: Callable[[Array], Array],
    experts: int,
) -> Float[Array, "t d"]:
    """Sums, for each token, `share * down(activation(gate(x)) * up(x))` over its chosen experts.

    Args:
        x: The tokens.
        chosen: Each token's experts, as indices into `weights`. An index that is out of range
            stands for an expert on another device, and adds nothing.
        shares: The router's weight for each choice.
        weights: The gate, up and down projections of the experts that this device holds.
        activation: The function that is applied to the gate.
        experts: The number of experts on all devices together.
    """
    gate, up, down = weights
    local_experts = len(gate)
    assignments = chosen.size
    on_cpu = sharding.platform() == "cpu"
    if on_cpu:
        # A CPU reads an expert's weights once for each block, so it is better off with one block
        # for each expert, a quarter larger than the average expert needs.
        block_size = bucket(assignments * 5 // (4 * experts), 2, least=8)
    else:
        block_size = floor_power_of_two(assignments / experts)
    # At worst, each expert leaves one block partly filled.
    block_count = min(assignments, math.ceil(assignments / block_size) + local_experts)
    dispatch = _dispatch(chosen, local_experts, block_count, block_size)

    def multiply(blocks: Array, matrices: Array) -> Array:
        if on_cpu:
            used_blocks = dispatch.block_ends[local_experts - 1]
            return _block_by_block(blocks, matrices, dispatch.expert_of_block, used_blocks)
        return einsum("bti,boi->bto", blocks, matrices[dispatch.expert_of_block])

    inputs = _take_or_zero(x, dispatch.token_of_slot).reshape(block_count, block_size, -1)
    hidden = activation(multiply(inputs, gate)) * multiply(inputs, up)
    outputs = multiply(hidden, down).reshape(block_count * block_size, -1)
    by_choice = _take_or_zero(outputs, dispatch.slot_of_assignment.reshape(chosen.shape))
    return (by_choice * shares[..., None]).sum(1).astype(x.dtype)


def _dispatch(
    chosen: Int[Array, "t a"], local_experts: int, block_count: int, block_size: int
) -> _Dispatch:
    """Sorts the assignments by expert. Each expert's assignments start a new block."""
    token_count, active_experts = chosen.shape
    slot_count = block_count * block_size

    # All experts on other devices are counted as one further expert, which gets no slots.
    expert = jnp.where((chosen >= 0) & (chosen < local_experts), chosen, local_experts).ravel()
    counts = jnp.bincount(expert, length=local_experts + 1)
    block_ends = jnp.cumsum(-(-counts // block_size))  # the division rounds up

    sorted_index = jnp.argsort(jnp.argsort(expert))
    index_within_expert = sorted_index - (jnp.cumsum(counts) - counts)[expert]
    is_local = expert < local_experts
    block_starts = block_ends + counts // -block_size  # subtracts ceil(counts / block_size)
    slot = block_starts[expert] * block_size + index_within_expert
    slot_of_assignment = jnp.where(is_local, slot, slot_count)

    empty_slots = jnp.full(slot_count, token_count)
    token_of_assignment = jnp.arange(chosen.size) // active_experts
    token_of_slot = empty_slots.at[slot_of_assignment].set(token_of_assignment, mode="drop")

    experts_before_block = (jnp.arange(block_count)[:, None] >= block_ends).sum(1)
    expert_of_block = jnp.minimum(experts_before_block, local_experts - 1)
    return _Dispatch(slot_of_assignment, token_of_slot, expert_of_block, block_ends)


def _take_or_zero(x: Array, index: Array) -> Array:
    """Returns `x[index]`, with zeros where the index is out of range."""
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _block_by_block(
    x: Float[Array, "blocks block_size inputs"],
    matrices: Float[Array, "e outputs inputs"],
    expert_of_block: Int[Array, " blocks"],
    used_blocks: Int[Array, ""],
) -> Float[Array, "blocks block_size outputs"]:
    """Multiplies each used block by its expert's matrix, in a loop that copies no matrix."""

    def multiply_block(block: Array, out: Array) -> Array:
        product = einsum("ti,oi->to", x[block], matrices[expert_of_block[block]])
        return out.at[block].set(product)

    zeros = jnp.zeros((*x.shape[:2], matrices.shape[1]), x.dtype)
    return jax.lax.fori_loop(0, used_blocks, multiply_block, zeros)


def _block_by_block_forward(*inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    return _block_by_block(*inputs), inputs


def _block_by_block_backward(
    inputs: tuple[Array, ...], grad: Array
) -> tuple[Array, Array, None, None]:
    x, matrices, expert_of_block, used_blocks = inputs

    def add_block(block: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        x_grad, matrices_grad = grads
        block_grad = einsum("to,oi->ti", grad[block], matrices[expert_of_block[block]])
        matrix_grad = einsum("to,ti->oi", grad[block], x[block])
        x_grad = x_grad.at[block].set(block_grad)
        accumulated = matrices_grad[expert_of_block[block]] + matrix_grad
        matrices_grad = jax.lax.dynamic_update_index_in_dim(
            matrices_grad, accumulated, expert_of_block[block], 0
        )
        return x_grad, matrices_grad

    zeros = jnp.zeros_like(x), jnp.zeros_like(matrices)
    x_grad, matrices_grad = jax.lax.fori_loop(0, used_blocks, add_block, zeros)
    return x_grad, matrices_grad, None, None


_block_by_block.defvjp(_block_by_block_forward, _block_by_block_backward)
