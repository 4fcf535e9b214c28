"""The compiled programs of sampling: prefill a layer at a time, the first tokens, and the decode loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from tunix_like.devices.sharding import constrain, paced
from tunix_like.generate.cache import Decode, Prefill, Seating, fork, placed
from tunix_like.kernels.sampling import Sampling, sample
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
    live: Bool[Array, " slots"]
    seed: UInt32[Array, "slots 2"]


class Decoded(NamedTuple):
    tokens: Int[Array, "steps slots"]
    log_probs: Float[Array, "steps slots"]
    length: Int[Array, " slots"]


def _draw(logits: Array, seeds: Array, index: Array, how: Sampling) -> tuple[Array, Array]:
    def uniform(seed: Array, index: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index), (2,))

    return sample(logits, jax.vmap(uniform)(seeds, index), how)


@jax.jit
def _embed(ends: Part, tokens: Int[Array, " t"]) -> Stream:
    return ends.module().embed(tokens)


@paced
@functools.partial(jax.jit, donate_argnames="state")
def _prefill_layer(layer: Part, taken: Stream, layout: Prefill, turns: Any, state: Any) -> tuple[Stream, Any]:
    return layer.module()(taken, layout, turns, state)


def prefill(model: Snapshot, tokens: Int[Array, " t"], layout: Prefill, rows: list[Any]) -> Float[Array, "prompts d"]:
    """Each prompt's last hidden state. The state in `rows` is replaced in place."""

    def call(i: int, taken: Stream, turns: Any) -> Stream:
        given, rows[i] = _prefill_layer(model.layers[i], taken, layout, turns, rows[i])
        return given

    last = through_layers(model.spec, _embed(model.ends, tokens), layout.positions, call)
    return last_hidden(last["x"], layout.lengths)


@jax.jit
def last_hidden(x: Float[Array, "t d"], lengths: Int[Array, " prompts"]) -> Float[Array, "prompts d"]:
    return constrain(x.reshape(len(lengths), -1, x.shape[1])[jnp.arange(len(lengths)), lengths - 1], "batch")


@jax.jit
def first_tokens(
    ends: Part, hidden: Float[Array, "prompts d"], seeds: UInt32[Array, "prompts seats 2"], how: Sampling
) -> tuple[Int[Array, "prompts seats"], Float[Array, "prompts seats"]]:
    logits = jnp.repeat(ends.module().logits(hidden), seeds.shape[1], 0)
    drawn = _draw(logits, seeds.reshape(-1, 2), jnp.zeros(len(logits), jnp.int32), how)
    return constrain(drawn[0].reshape(seeds.shape[:2])), constrain(drawn[1].reshape(seeds.shape[:2]))


@functools.partial(jax.jit, donate_argnames="own")
def decode(
    model: Snapshot,
    prompts: list[Any],
    own: list[Any],
    slots: Slots,
    seating: Seating,
    rules: Rules,
    steps: Int[Array, ""],
    until_live: Int[Array, ""],
) -> tuple[list[Any], Decoded]:
    """Decodes `steps` tokens in every live slot, or until no more than `until_live` slots are live."""
    rows = seating.seat // seating.slot.shape[1]
    offset = seating.prompt_length[rows]
    own = [fork(*states, slots.length == 1, rows) for states in zip(prompts, own, strict=True)]
    Loop = tuple[Array, list[Any], Slots, Array, Array]

    def unfinished(loop: Loop) -> Array:
        step, _, slots, _, _ = loop
        return (step < steps) & (slots.live.sum() > until_live)

    def advance(loop: Loop) -> Loop:
        step, own, slots, tokens, log_probs = loop
        layout = Decode(offset + slots.length - 1, jnp.where(slots.live, slots.length, 0), seating)
        ends, written = model.ends.module(), list(own)

        def call(i: int, taken: Stream, turns: Any) -> Stream:
            given, written[i] = model.layers[i].module()(taken, layout, turns, (prompts[i], own[i]))
            return given

        x = through_layers(model.spec, ends.embed(slots.token), layout.positions, call)["x"]
        token, log_prob = _draw(ends.logits(x), slots.seed, slots.length, rules.sampling)
        count = slots.length + slots.live
        live = slots.live & (count < rules.max_tokens) & (token[:, None] != rules.stop_ids).all(-1)
        slots = Slots(token, count, live, slots.seed)
        return step + 1, written, slots, tokens.at[step].set(token), log_probs.at[step].set(log_prob)

    shape = (MAX_STEPS, len(slots.token))
    start = jnp.int32(0), own, slots, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
    _, own, slots, tokens, log_probs = jax.lax.while_loop(unfinished, advance, start)
    return [placed(cache) for cache in own], Decoded(constrain(tokens), constrain(log_probs), constrain(slots.length))
