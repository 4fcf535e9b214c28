"""Decides how much goes into one micro-batch, from the model's size and the free memory."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import memory, sharding
from tunix_like.errors import SequenceTooLong, UserError
from tunix_like.kernels.attention import QUERY_BLOCK
from tunix_like.kernels.attention_options import Kernel
from tunix_like.models.decoder import Decoder
from tunix_like.models.footprint import Footprint, Sizes
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.spec import AttentionSpec
from tunix_like.shapes import WIDTH_MULTIPLE, bucket, floor_power_of_two

# These count tokens on each data shard. Past the first, a micro-batch is no faster. Below the
# second, it is slower than recomputing. A CPU is fastest on what stays in its caches.
PREFERRED_TOKENS = {"cpu": 1024, "gpu": 16384, "tpu": 8192}
FEWEST_EFFICIENT_TOKENS = {"cpu": 256, "gpu": 2048, "tpu": 2048}
MOST_TOKENS = 2**24
# The head scores between these numbers of targets at once, and their logits may take this share
# of the free memory.
LARGEST_CHUNK = {"cpu": 512, "gpu": 4096, "tpu": 2048}
SMALLEST_CHUNK = 16
CHUNK_SHARE = 1 / 16
# Padding and repeated prefixes may make the attention view this many times its unique tokens.
VIEW_CELLS_PER_TOKEN = 4
# Rounding a shape up may make it this much larger.
PADDING_ALLOWANCE = 1.25
# A footprint errs on the high side. A job that seems to be over by less than this is still tried.
OVERESTIMATE = 1.3
# The limit is rounded down to this many steps between two powers of two, so that a small change
# in the free memory, as after a resume, does not change how batches are cut.
LIMIT_STEPS = 32


@dataclass(frozen=True)
class Budget:
    """The limits of a micro-batch on one data shard."""

    preferred: int  # A micro-batch is filled to this many tokens.
    limit: int  # This many tokens fit in memory. A larger group is split.
    chunk: int  # The head computes the logits of this many targets at once.
    recompute: bool = False
    flat: bool = False  # Attention runs on the flat list of tokens, without a view.
    max_width: int | None = None  # Sequences may not be padded past this.


def choose(
    models: Sequence[LanguageModel],
    footprint: Footprint,
    config: TrainingConfig,
    spare_bytes: int,
    lengths: Int[np.ndarray, " b"],
    training: bool,
    has_run_out: bool = False,
) -> Budget:
    """Fits the micro-batches of sequences with these lengths into `spare_bytes`.

    All `models` will run on them, and the `footprint` is that of the first.
    Once memory `has_run_out`, the user's `micro_batch_tokens` is only an upper bound.
    """
    platform = sharding.platform(models[0].mesh)
    longest = int(lengths.max(initial=1))
    affordable_chunk = floor_power_of_two(max(spare_bytes, 0) * CHUNK_SHARE / footprint.logits(1))
    chunk = min(max(affordable_chunk, SMALLEST_CHUNK), LARGEST_CHUNK[platform])

    def bytes_needed(tokens: int, recompute: bool) -> float:
        padded = PADDING_ALLOWANCE * tokens
        sizes = Sizes(padded, VIEW_CELLS_PER_TOKEN * padded, longest, padded, chunk)
        return footprint.peak_bytes(sizes, training, recompute)

    recompute = config.recompute
    if recompute is None:
        wanted = max(longest, config.micro_batch_tokens or FEWEST_EFFICIENT_TOKENS[platform])
        recompute = bytes_needed(wanted, recompute=False) > spare_bytes

    if config.micro_batch_tokens and not has_run_out:
        preferred = limit = config.micro_batch_tokens
    else:
        room = spare_bytes if has_run_out else OVERESTIMATE * spare_bytes
        _require_room_for_one(footprint, longest, room, training, recompute)
        fitting = bisect.bisect_right(
            range(1, MOST_TOKENS + 1), float(spare_bytes), key=lambda n: bytes_needed(n, recompute)
        )
        fitting -= fitting % max(floor_power_of_two(fitting) // LIMIT_STEPS, 1)
        limit = min(max(fitting, longest), config.micro_batch_tokens or MOST_TOKENS)
        preferred = min(PREFERRED_TOKENS[platform], limit)

    flat = platform == "cpu" and all(_is_faster_flat(model, lengths) for model in models)
    padded_width = bucket(longest, least=WIDTH_MULTIPLE)
    max_width = min(model.usable_width(longest, padded_width) for model in models)
    return Budget(preferred, limit, chunk, recompute, flat, max_width)


def _require_room_for_one(
    footprint: Footprint, longest: int, room: float, training: bool, recompute: bool
) -> None:
    def bytes_needed(length: float) -> float:
        padded = PADDING_ALLOWANCE * length
        sizes = Sizes(padded, padded, padded, padded, SMALLEST_CHUNK)
        return footprint.peak_bytes(sizes, training, recompute)

    if bytes_needed(longest) <= room:
        return
    message = (
        f"A sequence of {longest} tokens needs about {bytes_needed(longest) / 2**30:.1f} GiB, "
        "which a device does not have left."
    )
    if bytes_needed(1) >= room / 2:  # It is the model that is too large, and not the sequence.
        memory.refuse(UserError(f"{message} Use LoRA or more devices."))
        return
    fitting = bisect.bisect_right(range(1, longest), room / OVERESTIMATE, key=bytes_needed)
    advice = "Use shorter sequences, LoRA or more devices."
    memory.refuse(SequenceTooLong(f"{message} {advice}", fitting))


def _are_alike(lengths: Int[np.ndarray, " b"]) -> bool:
    """Returns whether padding all sequences to the longest would add at most a tenth."""
    return bool(lengths.sum() >= 0.9 * lengths.max(initial=0) * len(lengths))


def _is_faster_flat(model: LanguageModel, lengths: Int[np.ndarray, " b"]) -> bool:
    """On a CPU, a view's few large products win only on short sequences of like length."""
    if not isinstance(model, Decoder):
        return False
    if lengths.max(initial=0) <= QUERY_BLOCK and _are_alike(lengths):
        return False
    return all(
        isinstance(layer.mixer, AttentionSpec) and Kernel.TREE in layer.mixer.options.kernels
        for layer in model.spec.layers
    )
