"""How much work goes into one micro-batch, from the model's size and the memory that is free."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import memory, sharding
from tunix_like.errors import SequenceTooLong, UserError
from tunix_like.kernels.attention import QUERY_BLOCK
from tunix_like.kernels.attention_options import Kernel
from tunix_like.models import footprint
from tunix_like.models.snapshot import Snapshot
from tunix_like.models.spec import AttentionSpec, ModelSpec
from tunix_like.shapes import floor_power_of_two

# Tokens for each data shard: past the first a micro-batch is no faster, and below the second it is slower than
# recomputing. A CPU is fastest on what stays in its caches.
PREFERRED_TOKENS = {"cpu": 1024, "gpu": 16384, "tpu": 8192}
FEWEST_EFFICIENT_TOKENS = {"cpu": 256, "gpu": 2048, "tpu": 2048}
LARGEST_CHUNK = {"cpu": 512, "gpu": 4096, "tpu": 2048}
SMALLEST_CHUNK = 16
MOST_TOKENS = 2**24
# Padding and repeated prefixes may make the attention view this many times as large as the tokens in it.
SLOTS_PER_TOKEN = 4
# Shapes are rounded up, and one that is already compiled is used for less work than it could hold.
PADDING_ALLOWANCE = 1.25
# `peak_bytes` errs on the high side. A job whose smallest plan seems to be over by less than this is still tried.
OVERESTIMATE = 1.3


@dataclass(frozen=True)
class Budget:
    """For one data shard."""

    preferred: int  # tokens to fill a micro-batch to
    limit: int  # tokens that fit; a larger group is split
    chunk: int  # scored tokens whose logits are computed at once
    recompute: bool = False
    flat: bool = False  # whether attention needs no view


class Sizes(NamedTuple):
    """What one data shard holds of a micro-batch, with its padding."""

    tokens: float
    slots: float  # of the attention view
    width: float  # of the longest sequence
    pairs: float  # that are scored
    chunk: float  # the most of those that the head scores at once


def peak_bytes(model: Snapshot, sizes: Sizes, training: bool, recompute: bool) -> float:
    """The memory that one micro-batch takes on a device at its peak, apart from the weights and their gradient."""
    spec = model.spec
    residual = sizes.tokens * spec.dim * model.compute_dtype.itemsize
    layer = footprint.layer_scratch(
        model, sizes.tokens, sizes.slots, sizes.width, backward=training
    )
    logits_kept = (
        3 if spec.logit_cap else 1
    )  # the cap's gradient needs the values before and after it
    chunk = footprint.logits(model, sizes.chunk)
    head = 1.25 * chunk + footprint.gathered_head(model)
    if not training:
        return 3 * residual + max(layer, head)
    if any(name.startswith(("embed_tokens", "lm_head")) for name in model.ends.trained):
        head += footprint.head_matrix(model)
    in_all_layers = footprint.kept_by_layers(model, sizes.tokens, sizes.slots)
    if recompute:
        kept = len(spec.layers) * residual
        layer, head = layer + in_all_layers / len(spec.layers), head + logits_kept * chunk
    else:
        kept = in_all_layers
        head += logits_kept * footprint.logits(model, sizes.pairs)
    return kept + 4 * residual + max(layer, head)


def gradient_bytes(model: Snapshot) -> int:
    """The bytes that one device holds of the float32 gradient."""
    return sum(
        4 * memory.device_bytes(w) // w.dtype.itemsize for w in jax.tree.leaves(model.trained)
    )


def choose(
    model: Snapshot,
    config: TrainingConfig,
    spare_bytes: int,
    lengths: np.ndarray,
    training: bool,
    has_run_out: bool = False,
) -> Budget:
    """Fits the micro-batches into `spare_bytes`.

    Args:
        lengths: Those of the batch's sequences.
        has_run_out: Whether memory ran out before. The user's `micro_batch_tokens` is then only an upper bound.
    """
    longest, platform = int(lengths.max(initial=1)), sharding.platform(model.mesh)
    affordable_chunk = floor_power_of_two(max(spare_bytes, 0) / 16 / footprint.logits(model, 1))
    chunk = min(max(affordable_chunk, SMALLEST_CHUNK), LARGEST_CHUNK[platform])

    def needed(tokens: int, recompute: bool) -> float:
        padded = PADDING_ALLOWANCE * tokens
        return peak_bytes(
            model,
            Sizes(padded, SLOTS_PER_TOKEN * padded, longest, padded, chunk),
            training,
            recompute,
        )

    recompute = config.recompute
    if recompute is None:
        wanted = max(longest, config.micro_batch_tokens or FEWEST_EFFICIENT_TOKENS[platform])
        recompute = needed(wanted, recompute=False) > spare_bytes
    flat = platform == "cpu" and _is_faster_flat(model.spec, lengths)
    if config.micro_batch_tokens and not has_run_out:
        return Budget(config.micro_batch_tokens, config.micro_batch_tokens, chunk, recompute, flat)
    _require_room_for_one(
        model,
        longest,
        spare_bytes if has_run_out else OVERESTIMATE * spare_bytes,
        training,
        recompute,
    )
    sizes = range(1, MOST_TOKENS + 1)
    limit = max(
        bisect.bisect_right(
            sizes, float(spare_bytes), key=lambda tokens: needed(tokens, recompute)
        ),
        longest,
    )
    limit = min(limit, config.micro_batch_tokens or limit)
    return Budget(min(PREFERRED_TOKENS[platform], limit), limit, chunk, recompute, flat)


def _require_room_for_one(
    model: Snapshot, longest: int, room: float, training: bool, recompute: bool
) -> None:
    def needed(length: float) -> float:
        return peak_bytes(
            model, Sizes(length, length, length, length, SMALLEST_CHUNK), training, recompute
        )

    least = needed(PADDING_ALLOWANCE * longest)
    if least <= room:
        return
    message = f"A sequence of {longest} tokens needs about {least / 2**30:.1f} GiB, which a device does not have left."
    if needed(1) >= room / 2:
        memory.refuse(UserError(f"{message} Use LoRA or more devices."))
        return
    lengths = range(1, longest)
    fitting = bisect.bisect_right(
        lengths, room / OVERESTIMATE, key=lambda length: needed(PADDING_ALLOWANCE * length)
    )
    memory.refuse(
        SequenceTooLong(f"{message} Use shorter sequences, LoRA or more devices.", fitting)
    )


def _is_faster_flat(spec: ModelSpec, lengths: np.ndarray) -> bool:
    """On a CPU, a view's few large products win only on short sequences of like length."""
    longest = lengths.max(initial=0)
    even = longest <= QUERY_BLOCK and lengths.sum() >= 0.9 * longest * len(lengths)
    mixers = [layer.mixer for layer in spec.layers]
    return not even and all(
        isinstance(mixer, AttentionSpec) and Kernel.TREE in mixer.options.kernels
        for mixer in mixers
    )
