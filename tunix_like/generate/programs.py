"""The compiled programs of sampling: prefill a layer at a time, the first tokens, and the decode loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt32

from tunix_like.devices import arrays, sharding
from tunix_like.devices.costs import Usage
from tunix_like.devices.programs import program
from tunix_like.devices.sharding import constrain
from tunix_like.devices.simulation import StandIn
from tunix_like.generate.cache import Decode, KeyValues, Prefill, Seating, fork, placed
from tunix_like.kernels.sampling import Sampling, sample
from tunix_like.models.modules import Linear
from tunix_like.models.snapshot import Part, Snapshot
from tunix_like.models.stream import Stream, through_layers

MAX_STEPS = 64


class Rules(NamedTuple):
    sampling: Sampling
    stop_ids: Int[Array, " stops"]
    max_tokens: Int[Array, ""]


class Slots(NamedTuple):
    token: Int[Array, " slots"]  # the latest sampled token, which the model has not yet seen
    length: Int[Array, " slots"]  # tokens sampled so far
    prompt_length: Int[Array, " slots"]
    live: Bool[Array, " slots"]
    seed: UInt32[Array, "slots 2"]


class Decoded(NamedTuple):
    tokens: Int[Array, "steps slots"]
    log_probs: Float[Array, "steps slots"]
    length: Int[Array, " slots"]


def _draw(logits: Array, seeds: Array, index: Array, how: Sampling) -> tuple[Array, Array]:
    def uniform(seed: Array, index: Array) -> Array:
        return jax.random.uniform(
            jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index), (2,)
        )

    def local(logits: Array, seeds: Array, index: Array, how: Sampling) -> tuple[Array, Array]:
        return sample(logits, jax.vmap(uniform)(seeds, index), how)

    # Each device samples from whole rows of logits. Where it can, the tensor axis shares out the rows too.
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    axis = "samples" if len(logits) % devices == 0 else "batch"
    return sharding.per_shard(local, [(axis,), (axis,), (axis,), ()], (axis,))(
        logits, seeds, index, how
    )


@program()
def _embed(ends: Part, tokens: Int[Array, " t"]) -> Stream:
    return ends.module().embed(tokens)


@program(donate=("state",))
def _prefill_layer(
    layer: Part, taken: Stream, layout: Prefill, turns: Any, state: Any
) -> tuple[Stream, Any]:
    return layer.module()(taken, layout, turns, state)


def prefill(
    model: Snapshot, tokens: Int[Array, " t"], layout: Prefill, rows: list[Any]
) -> Float[Array, "prompts d"]:
    """Each prompt's last hidden state. The state in `rows` is replaced in place."""

    def call(i: int, taken: Stream, turns: Any) -> Stream:
        given, rows[i] = _prefill_layer(model.layers[i], taken, layout, turns, rows[i])
        return given

    last = through_layers(model.spec, _embed(model.ends, tokens), layout.positions, call)
    return last_hidden(last["x"], layout.lengths)


@program()
def last_hidden(
    x: Float[Array, "t d"], lengths: Int[Array, " prompts"]
) -> Float[Array, "prompts d"]:
    def local(x: Array, lengths: Array) -> Array:
        return x.reshape(len(lengths), -1, x.shape[1])[jnp.arange(len(lengths)), lengths - 1]

    return sharding.per_shard(local, [("batch",)] * 2, ("batch",))(x, lengths)


def _stand_in_for_first_tokens(ends: Part, hidden: Array, seeds: Array, rules: Rules) -> StandIn:
    return StandIn(lambda results: [(results[0], _made_up_tokens(results[0].shape, seeds, rules))])


def _made_up_tokens(shape: tuple[int, ...], seeds: Array, rules: Rules) -> np.ndarray:
    """In a dry run, no completion is like another, and none stops before its limit."""
    allowed = np.setdiff1d(np.arange(rules.sampling.token_count), arrays.fetch(rules.stop_ids))
    return np.random.default_rng(arrays.fetch(seeds).ravel()).choice(allowed, shape)


@program(stand_in=_stand_in_for_first_tokens)
def first_tokens(
    ends: Part,
    hidden: Float[Array, "prompts d"],
    seeds: UInt32[Array, "prompts seats 2"],
    rules: Rules,
) -> tuple[Int[Array, "prompts seats"], Float[Array, "prompts seats"]]:
    logits = jnp.repeat(ends.module().logits(hidden), seeds.shape[1], 0)
    drawn = _draw(logits, seeds.reshape(-1, 2), jnp.zeros(len(logits), jnp.int32), rules.sampling)
    return constrain(drawn[0].reshape(seeds.shape[:2])), constrain(
        drawn[1].reshape(seeds.shape[:2])
    )


def _stand_in_for_decode(
    model: Snapshot,
    prompts: list[Any],
    own: list[Any],
    slots: Slots,
    seating: Seating,
    rules: Rules,
    steps: np.int32,
    until_live: np.int32,
    expanded_layers: int,
) -> StandIn:
    length, prompt_length, how, limit = arrays.fetch(
        (slots.length, seating.prompt_length, rules.sampling, rules.max_tokens)
    )
    live = length > 0
    taken = int(min(steps, (limit - length[live]).min()))
    filled = {}
    for states, lengths in (prompts, prompt_length), (own, live * (length + (taken - 1) / 2)):
        for keys in (state.keys for state in states if isinstance(state, KeyValues)):
            filled[keys.sharding.shard_shape(keys.shape)] = np.minimum(
                lengths / keys.shape[2], 1
            ).mean()

    def values(results: tuple[list[Any], Decoded]) -> list[tuple[Any, np.ndarray]]:
        decoded = results[1]
        tokens = _made_up_tokens(decoded.tokens.shape, slots.seed, rules)
        return [(decoded.tokens, tokens), (decoded.length, length + taken * live)]

    return StandIn(
        values,
        Usage(taken, tuple(filled.items()), costly_branches=bool(how.top_k or 0 < how.top_p < 1)),
    )


@program(
    static=("expanded_layers",),
    donate=("own",),
    stand_in=_stand_in_for_decode,
)
def decode(
    model: Snapshot,
    prompts: list[Any],
    own: list[Any],
    slots: Slots,
    seating: Seating,
    rules: Rules,
    steps: Int[Array, ""],
    until_live: Int[Array, ""],
    expanded_layers: int,
) -> tuple[list[Any], Decoded]:
    """Decodes `steps` tokens in every live slot, or until no more than `until_live` slots are live.

    The quantised weights of the first `expanded_layers` are decoded once for the call, and not for each token.
    """
    layers = [part.module() for part in model.layers]
    for _, node in nnx.iter_graph(layers[:expanded_layers]):
        if isinstance(node, Linear):
            node.expand(model.compute_dtype)
    rows = seating.seat // seating.slot.shape[1]
    own = [fork(*states, slots.length == 1, rows) for states in zip(prompts, own, strict=True)]
    Loop = tuple[Array, list[Any], Slots, Array, Array]

    def unfinished(loop: Loop) -> Array:
        step, _, slots, _, _ = loop
        return (step < steps) & (slots.live.sum() > until_live)

    def advance(loop: Loop) -> Loop:
        step, own, slots, tokens, log_probs = loop
        layout = Decode(
            slots.prompt_length + slots.length - 1, jnp.where(slots.live, slots.length, 0), seating
        )
        ends, written = model.ends.module(), list(own)

        def call(i: int, taken: Stream, turns: Any) -> Stream:
            given, written[i] = layers[i](taken, layout, turns, (prompts[i], own[i]))
            return given

        x = through_layers(model.spec, ends.embed(slots.token), layout.positions, call)["x"]
        token, log_prob = _draw(ends.logits(x), slots.seed, slots.length, rules.sampling)
        count = slots.length + slots.live
        live = slots.live & (count < rules.max_tokens) & (token[:, None] != rules.stop_ids).all(-1)
        slots = slots._replace(token=constrain(token, "batch"), length=count, live=live)
        return (
            step + 1,
            written,
            slots,
            tokens.at[step].set(token),
            log_probs.at[step].set(log_prob),
        )

    shape = (MAX_STEPS, len(slots.token))
    tokens, log_probs = (
        constrain(jnp.zeros(shape, dtype), None, "batch") for dtype in (jnp.int32, jnp.float32)
    )
    start = jnp.int32(0), own, slots, tokens, log_probs
    _, own, slots, tokens, log_probs = jax.lax.while_loop(unfinished, advance, start)
    return [placed(cache) for cache in own], Decoded(
        constrain(tokens), constrain(log_probs), constrain(slots.length)
    )
