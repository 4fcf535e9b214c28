"""The compiled programs of sampling: prefill, the first tokens, and the decode loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from tunix_like.devices import arrays, sharding
from tunix_like.devices.costs import Usage
from tunix_like.devices.programs import program
from tunix_like.devices.sharding import constrain
from tunix_like.devices.simulation import StandIn
from tunix_like.generate import kv_cache
from tunix_like.generate.draw import SamplingParams, Seeds, draw_tokens
from tunix_like.generate.kv_cache import Cache, Decode, DecodeCache, Prefill, PromptSharing
from tunix_like.models import lora
from tunix_like.models._stages import call_compiled
from tunix_like.models.decoder import Decoder
from tunix_like.models.language_model import Head
from tunix_like.models.modules import Hidden

# One call of the decode loop gives at most this many tokens for each slot.
MAX_STEPS = 64


class Slots(NamedTuple):
    """The state of the completion in each slot."""

    token: Int[Array, " slots"]  # The latest sampled token, which the model has not yet seen.
    length: Int[Array, " slots"]  # The number of tokens sampled so far.
    prompt_length: Int[Array, " slots"]
    is_live: Bool[Array, " slots"]
    seed: Seeds


class Decoded(NamedTuple):
    tokens: Int[Array, "steps slots"]
    log_probs: Float[Array, "steps slots"]
    length: Int[Array, " slots"]


class _LoopState(NamedTuple):
    step: Int[Array, ""]
    completion_cache: list[Cache]
    slots: Slots
    tokens: Int[Array, "steps slots"]
    log_probs: Float[Array, "steps slots"]


def prefill(
    model: Decoder, tokens: Int[Array, " tokens"], layout: Prefill, prompt_cache: list[Cache]
) -> tuple[Hidden, list[Cache]]:
    """Returns the last layer's output at each prompt's end, and the cache, which is donated."""
    output = model.forward(tokens, layout, prompt_cache, run=call_compiled)
    return _at_last_tokens(output.residual.x, layout.lengths), output.caches


@program()
def _at_last_tokens(x: Hidden, lengths: Int[Array, " prompts"]) -> Hidden:
    def take_locally(x: Hidden, lengths: Array) -> Hidden:
        return x.reshape(len(lengths), -1, x.shape[1])[jnp.arange(len(lengths)), lengths - 1]

    return sharding.per_shard(take_locally, [("batch",), ("batch",)], ("batch",))(x, lengths)


def _stand_in_for_first_tokens(
    head: Head, x: Hidden, seeds: Array, params: SamplingParams
) -> StandIn:
    def values(results: tuple[Array, Array]) -> list[tuple[Array, np.ndarray]]:
        tokens, _ = results
        return [(tokens, _made_up_tokens(tokens.shape, seeds, params))]

    return StandIn(values)


@program(stand_in=_stand_in_for_first_tokens)
def first_tokens(
    head: Head, x: Hidden, seeds: UInt32[Array, "prompts group_size 2"], params: SamplingParams
) -> tuple[Int[Array, "prompts group_size"], Float[Array, "prompts group_size"]]:
    """Draws the first token, and its log-prob, of each sample of the prompts just prefilled."""
    shape = seeds.shape[:2]
    logits = jnp.repeat(head(x), shape[1], axis=0)
    indices = jnp.zeros(len(logits), jnp.int32)
    tokens, log_probs = draw_tokens(logits, seeds.reshape(-1, 2), indices, params.sampling)
    return constrain(tokens.reshape(shape)), constrain(log_probs.reshape(shape))


def _stand_in_for_decode(
    model: Decoder,
    prompt_cache: list[Cache],
    completion_cache: list[Cache],
    slots: Slots,
    sharing: PromptSharing,
    params: SamplingParams,
    max_steps: np.int32,
    min_live: np.int32,
    dequantized_layers: int,
) -> StandIn:
    """Tells a dry run how many steps the loop takes, and how full the caches that it reads are."""
    length, prompt_lengths, sampling, max_tokens = arrays.fetch(
        (slots.length, sharing.prompt_lengths, params.sampling, params.max_tokens)
    )
    is_live = length > 0
    steps = int(min(max_steps, (max_tokens - length[is_live]).min()))
    mean_lengths = is_live * (length + (steps - 1) / 2)
    filled_share = {}
    for caches, lengths in [(prompt_cache, prompt_lengths), (completion_cache, mean_lengths)]:
        for cache in caches:
            if isinstance(cache, kv_cache.KeyValues):
                shard_shape = cache.keys.sharding.shard_shape(cache.keys.shape)
                filled_share[shard_shape] = np.minimum(lengths / cache.keys.shape[2], 1).mean()

    def values(results: tuple[list[Cache], Decoded]) -> list[tuple[Array, np.ndarray]]:
        _, decoded = results
        tokens = _made_up_tokens(decoded.tokens.shape, slots.seed, params)
        return [(decoded.tokens, tokens), (decoded.length, length + steps * is_live)]

    filters_logits = bool(sampling.top_k or 0 < sampling.top_p < 1)
    usage = Usage(steps, tuple(filled_share.items()), costly_branches=filters_logits)
    return StandIn(values, usage)


def _made_up_tokens(shape: tuple[int, ...], seeds: Array, params: SamplingParams) -> np.ndarray:
    """In a dry run, no completion is like another, and none stops before its limit."""
    allowed = np.setdiff1d(np.arange(params.sampling.token_count), arrays.fetch(params.stop_ids))
    return np.random.default_rng(arrays.fetch(seeds).ravel()).choice(allowed, shape)


@program(
    static=("dequantized_layers",), donate=("completion_cache",), stand_in=_stand_in_for_decode
)
def decode(
    model: Decoder,
    prompt_cache: list[Cache],
    completion_cache: list[Cache],
    slots: Slots,
    sharing: PromptSharing,
    params: SamplingParams,
    max_steps: Int[Array, ""],
    min_live: Int[Array, ""],
    dequantized_layers: int,
) -> tuple[list[Cache], Decoded]:
    """Decodes up to `max_steps` tokens in each live slot, while more than `min_live` are live.

    The first `dequantized_layers` decode their quantised weights once, and not for each token.
    """
    for path, linear in lora.linears(model).items():
        if int(path.split(".")[1]) < dequantized_layers:
            linear.dequantize_in_place(model.compute_dtype)
    completion_cache = [
        kv_cache.start_from_prompts(prompts, completions, slots.length == 1, sharing.entry_of_slot)
        for prompts, completions in zip(prompt_cache, completion_cache, strict=True)
    ]

    def should_go_on(state: _LoopState) -> Array:
        return (state.step < max_steps) & (state.slots.is_live.sum() > min_live)

    def decode_one_token(state: _LoopState) -> _LoopState:
        slots = state.slots
        positions = slots.prompt_length + slots.length - 1
        layout = Decode(positions, jnp.where(slots.is_live, slots.length, 0), sharing)
        caches = list(map(DecodeCache, prompt_cache, state.completion_cache))
        output = model.forward(slots.token, layout, caches)
        logits = model.head(output.residual.x)
        token, log_prob = draw_tokens(logits, slots.seed, slots.length, params.sampling)

        length = slots.length + slots.is_live
        is_live = slots.is_live & params.goes_on(token, length)
        return _LoopState(
            step=state.step + 1,
            completion_cache=[cache.completions if cache else None for cache in output.caches],
            slots=slots._replace(token=constrain(token, "batch"), length=length, is_live=is_live),
            tokens=state.tokens.at[state.step].set(token),
            log_probs=state.log_probs.at[state.step].set(log_prob),
        )

    shape = (MAX_STEPS, len(slots.token))
    tokens = constrain(jnp.zeros(shape, jnp.int32), None, "batch")
    log_probs = constrain(jnp.zeros(shape, jnp.float32), None, "batch")
    start = _LoopState(jnp.int32(0), completion_cache, slots, tokens, log_probs)
    end = jax.lax.while_loop(should_go_on, decode_one_token, start)
    decoded = Decoded(constrain(end.tokens), constrain(end.log_probs), constrain(end.slots.length))
    return [kv_cache.constrain(cache) for cache in end.completion_cache], decoded
