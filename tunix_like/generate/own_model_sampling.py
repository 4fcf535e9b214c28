"""Samples from a user's own module, on padded batches.

A module with `init_cache` and `decode_step` is fed one token at a time. Any other is run on the
whole sequences again for each new token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.generate import stopping
from tunix_like.generate.capacity import MOST_SLOTS
from tunix_like.generate.draw import SamplingParams, Seeds, draw_tokens, key_data
from tunix_like.generate.protocol import Request, Sample
from tunix_like.generate.slots import PendingSample
from tunix_like.models.footprint import OwnModelFootprint, Sizes
from tunix_like.models.own_model import OwnModel
from tunix_like.models.split_module import SplitModule
from tunix_like.shapes import WIDTH_MULTIPLE, bucket, floor_power_of_two, pad


class _LoopState(NamedTuple):
    token_ids: Int[Array, "b t"]  # The prompts, and then the completions so far.
    log_probs: Float[Array, "b t"]
    lengths: Int[Array, " b"]  # The number of tokens sampled so far.
    is_live: Bool[Array, " b"]
    step: Int[Array, ""]
    cache: PyTree


def generate(
    model: OwnModel,
    codec: ChatCodec,
    requests: Sequence[Request],
    config: RolloutConfig,
    spare_bytes: int,
) -> list[list[Sample]]:
    """Returns a sample for each seed of each request."""
    pending = [[PendingSample(seed) for seed in request.seeds] for request in requests]
    queue = [
        (request.prompt, sample)
        for request, samples in zip(requests, pending, strict=True)
        for sample in samples
    ]
    queue.sort(key=lambda item: len(item[0]))
    needed = len(queue[-1][0]) + config.max_tokens_to_generate
    # The last token is never read, so the model need not take it.
    width = model.usable_width(needed - 1, bucket(needed - 1, 2, WIDTH_MULTIPLE))
    batch_size = _batch_size(model, len(queue), width, config, spare_bytes)
    params = arrays.put(SamplingParams.of(config, codec.token_count), model.mesh)

    for start in range(0, len(queue), batch_size):
        batch = queue[start : start + batch_size]
        padded = batch + [batch[-1]] * (batch_size - len(batch))
        token_ids = pad([prompt for prompt, _ in padded], np.int32, width + 1)
        prompt_lengths = np.array([len(prompt) for prompt, _ in padded], np.int32)
        seeds = np.array([key_data(sample.seed) for _, sample in padded], np.uint32)
        with sharding.using(model.mesh):
            inputs = arrays.put((token_ids, prompt_lengths, seeds), model.mesh, "batch")
            token_ids, log_probs, lengths = arrays.fetch(_sample(model.module, *inputs, params))
        for i, (prompt, sample) in enumerate(batch):
            span = slice(len(prompt), len(prompt) + lengths[i])
            tokens = token_ids[i, span].tolist()
            stopping.extend(sample, tokens, log_probs[i, span].tolist(), config, codec)
    return [[sample.result() for sample in samples] for samples in pending]


def _batch_size(
    model: OwnModel, count: int, width: int, config: RolloutConfig, spare_bytes: int
) -> int:
    shards = sharding.shard_count(model.mesh)
    sizes = Sizes(tokens=width, cells=width, width=width, targets=1, chunk=1)
    sequence_bytes = OwnModelFootprint(model).peak_bytes(sizes, training=False, recompute=False)
    most = min(
        floor_power_of_two(max(spare_bytes, 0) / sequence_bytes),
        MOST_SLOTS[sharding.platform(model.mesh)],
    )
    if config.decode_batch_size:
        most = max(config.decode_batch_size // shards, 1)
    return shards * min(bucket((count + shards - 1) // shards), most)


@program()
def _sample(
    module: SplitModule,
    token_ids: Int[Array, "b t"],
    prompt_lengths: Int[Array, " b"],
    seeds: Seeds,
    params: SamplingParams,
) -> tuple[Int[Array, "b t"], Float[Array, "b t"], Int[Array, " b"]]:
    """Returns the sequences with their completions, the log-probs, and the completions' lengths."""
    batch_size, width = token_ids.shape
    rows = jnp.arange(batch_size)

    def draw_one_token(state: _LoopState) -> _LoopState:
        positions = prompt_lengths + state.lengths  # The next tokens go here.
        if module.has_cache:
            # All sequences are at one position, so those still in their prompts draw nothing.
            logits, cache = module.decode_step(
                state.token_ids[:, state.step], state.step, state.cache
            )
            is_drawing = state.is_live & (positions == state.step + 1)
        else:
            features = module.body(state.token_ids[:, :-1])
            logits = module.head(features[rows, jnp.minimum(positions, width - 1) - 1])
            cache = None
            is_drawing = state.is_live

        token, log_prob = draw_tokens(logits, seeds, state.lengths, params.sampling)
        is_written = is_drawing[:, None] & (jnp.arange(width) == positions[:, None])
        lengths = state.lengths + is_drawing
        return _LoopState(
            token_ids=jnp.where(is_written, token[:, None], state.token_ids),
            log_probs=jnp.where(is_written, log_prob[:, None], state.log_probs),
            lengths=lengths,
            is_live=jnp.where(is_drawing, params.goes_on(token, lengths), state.is_live),
            step=state.step + 1,
            cache=cache,
        )

    start = _LoopState(
        token_ids=token_ids,
        log_probs=jnp.zeros(token_ids.shape, jnp.float32),
        lengths=jnp.zeros(batch_size, jnp.int32),
        is_live=jnp.ones(batch_size, bool),
        step=jnp.int32(0),
        cache=module.merge().init_cache(batch_size, width - 1) if module.has_cache else None,
    )
    end = jax.lax.while_loop(lambda state: state.is_live.any(), draw_one_token, start)
    return jax.tree.map(sharding.constrain, (end.token_ids, end.log_probs, end.lengths))
