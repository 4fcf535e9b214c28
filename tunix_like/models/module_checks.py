"""Tries a user's own module on a few tokens, and refuses it if it is no causal language model."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, PyTree

from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.errors import UserError, require
from tunix_like.models.split_module import SplitModule

# The length of the sequences on which a module is first tried.
PROBE_LENGTH = 8
# A lower logit is a mask, and says nothing of the scale of the others.
LOWEST_REAL_LOGIT = -1e3


def checked_logits(module: SplitModule, length: int) -> jax.ShapeDtypeStruct:
    """Runs the checks on the current mesh, and returns the shape and type of the logits."""
    name = module.module_class.__name__
    shape = (sharding.shard_count(jax.sharding.get_abstract_mesh()), length)
    ids = jax.ShapeDtypeStruct(shape, jnp.int32)
    try:
        logits = jax.eval_shape(lambda module, ids: module.merge()(ids), module, ids)
    except Exception as error:
        raise UserError(
            f"{name}(token_ids) failed on integers of shape {shape}: {error}"
        ) from error
    require(
        getattr(logits, "shape", ())[:-1] == shape and jnp.issubdtype(logits.dtype, jnp.floating),
        f"{name}(token_ids) must return logits of shape [batch, length, vocabulary]. "
        f"For token_ids of shape {shape}, it returned {logits}.",
    )
    zero_weights = tuple(key for key, is_zero in arrays.fetch(_are_zero(module)).items() if is_zero)
    looks_ahead, head_differs, cache_differs = arrays.fetch(_faults(module, shape, zero_weights))
    require(
        not looks_ahead,
        f"{name} is not causal: its logits at one position change with later tokens. "
        "It would learn to read the answer. Give its attention a causal mask, and its "
        'convolutions padding="CAUSAL".',
    )
    require(
        not head_differs,
        f"{name}.logits({name}.hidden_states(token_ids)) must equal {name}(token_ids).",
    )
    require(
        not cache_differs,
        f"{name}.decode_step must give the logits that {name}(token_ids) has at that position.",
    )
    return logits


@program(static=("width",))
def gives_nan(module: SplitModule, width: int) -> Bool[Array, ""]:
    rows = sharding.shard_count(jax.sharding.get_abstract_mesh())
    return jnp.isnan(module.body(jnp.zeros((rows, width), jnp.int32))).any()


@program()
def _are_zero(module: SplitModule) -> dict[str, Bool[Array, ""]]:
    return {
        name: ~variable.get_value().any()
        for name, variable in module.variables.items()
        if isinstance(variable, nnx.Param)
    }


def _with_noise(module: SplitModule, names: tuple[str, ...]) -> SplitModule:
    """Fills the named weights with noise. A layer that starts at zero would hide its faults."""
    variables = dict(module.variables)
    for name in names:
        zeros = variables[name].get_value()
        noise = 0.1 * jnp.cos(jnp.arange(zeros.size)).reshape(zeros.shape)
        variables[name] = variables[name].replace(noise.astype(zeros.dtype))
    return dataclasses.replace(module, variables=variables)


@program(static=("shape", "zero_weights"))
def _faults(
    module: SplitModule, shape: tuple[int, int], zero_weights: tuple[str, ...]
) -> tuple[Array, Array, Array]:
    """Returns whether later tokens change earlier logits, and whether the head or cache is off."""
    module = _with_noise(module, zero_weights)
    batch_size, length = shape
    positions = jnp.arange(length)
    ids = jnp.broadcast_to(positions % 2, shape)

    def logits_if_changed_after(position: Array) -> Array:
        return module.merge()(jnp.where(positions > position, 1 - ids, ids))

    changed = jax.lax.map(logits_if_changed_after, positions)  # [length, batch, length, vocab]
    logits = changed[-1]
    before_the_change = changed[positions, :, positions].swapaxes(0, 1)
    looks_ahead = _differ(logits, before_the_change, 1e-5)

    # The other ways to the logits round differently.
    tolerance = 1e-2 if logits.dtype == jnp.float32 else 1e-1
    head_differs = _differ(logits[:, -1], module.head(module.body(ids)[:, -1]), tolerance)
    cache_differs = jnp.array(False)
    if module.has_cache:

        def feed(cache: PyTree, position: Array) -> tuple[PyTree, Array]:
            step_logits, cache = module.decode_step(ids[:, position], position, cache)
            return cache, step_logits

        cache = module.merge().init_cache(batch_size, length)
        _, by_position = jax.lax.scan(feed, cache, positions)
        cache_differs = _differ(logits, by_position.swapaxes(0, 1), tolerance)
    return looks_ahead, head_differs, cache_differs


def _differ(a: Array, b: Array, tolerance: float) -> Bool[Array, ""]:
    a, b = (jnp.where(x > LOWEST_REAL_LOGIT, x, 0) for x in (a, b))
    return jnp.abs(a - b).max() > tolerance * jnp.abs(a).max()
