"""Draws each next token from logits, with random numbers that depend only on the sample's seed."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from tunix_like.config.rollout import RolloutConfig
from tunix_like.devices import sharding
from tunix_like.kernels.sampling import Sampling, sample
from tunix_like.shapes import HostArray, bucket, pad

Seeds = UInt32[Array, "samples 2"]


class SamplingParams(NamedTuple):
    """The settings of sampling, as arrays, so that changing one compiles nothing."""

    sampling: Sampling
    stop_ids: Int[Array, " stops"]  # It is padded with -1.
    max_tokens: Int[Array, ""]

    @classmethod
    def of(cls, config: RolloutConfig, token_count: int) -> "SamplingParams":
        """Returns the settings on the host. Ids from `token_count` on are never drawn."""
        temperature: HostArray = np.float32(config.temperature)
        top_k: HostArray = np.int32(config.top_k)
        top_p: HostArray = np.float32(config.top_p)
        width = bucket(len(config.stop_token_ids), least=8)
        stop_ids = pad([config.stop_token_ids], np.int32, width, value=-1)[0]
        max_tokens: HostArray = np.int32(config.max_tokens_to_generate)
        return cls(Sampling(temperature, top_k, top_p, token_count), stop_ids, max_tokens)

    def goes_on(self, tokens: Int[Array, " samples"], lengths: Int[Array, " samples"]) -> Array:
        """Returns whether each sample needs another token, given its latest one and its length."""
        return (lengths < self.max_tokens) & (tokens[:, None] != self.stop_ids).all(-1)


def key_data(seed: int) -> tuple[int, int]:
    """Returns a 64-bit seed as the two words of a random key."""
    return divmod(seed, 2**32)


def draw_tokens(
    logits: Float[Array, "samples vocab"],
    seeds: Seeds,
    indices: Int[Array, " samples"],
    sampling: Sampling,
) -> tuple[Int[Array, " samples"], Float[Array, " samples"]]:
    """Returns a token and its log-prob for each sample, given how many it has drawn before."""

    def random_numbers(seed: Array, index: Array) -> Float[Array, " 2"]:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, index), (2,))

    def draw_locally(
        logits: Array, seeds: Seeds, indices: Array, sampling: Sampling
    ) -> tuple[Array, Array]:
        return sample(logits, jax.vmap(random_numbers)(seeds, indices), sampling)

    # A device needs all logits of a sample. Where they divide, samples go to every device.
    device_count = max(jax.sharding.get_abstract_mesh().size, 1)
    axes = ("samples",) if len(logits) % device_count == 0 else ("batch",)
    draw = sharding.per_shard(draw_locally, [axes, axes, axes, ()], axes)
    return draw(logits, seeds, indices, sampling)
