"""How much work goes into one micro-batch, from the model's size and the memory that is free."""

from dataclasses import dataclass

import numpy as np

from tunix_like.config.training import TrainingConfig
from tunix_like.devices import sharding
from tunix_like.errors import require
from tunix_like.kernels.attention import QUERY_BLOCK
from tunix_like.models.snapshot import Snapshot
from tunix_like.models.spec import AttentionSpec, ModelSpec
from tunix_like.shapes import floor_power_of_two

# Tokens for each data shard: past the first a micro-batch is no faster, and below the second it is slower than
# recomputing. A CPU is fastest on what stays in its caches.
PREFERRED_TOKENS = {"cpu": 1024, "gpu": 16384, "tpu": 8192}
FEWEST_EFFICIENT_TOKENS = {"cpu": 256, "gpu": 2048, "tpu": 2048}
LARGEST_CHUNK = {"cpu": 512, "gpu": 4096, "tpu": 2048}
# Padding and repeated prefixes may make the attention view this many times as large as the tokens in it.
SLOTS_PER_TOKEN = 4
# Shapes are rounded up, and one that is already compiled is used for less work than it could hold.
PADDING_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Budget:
    """For one data shard."""

    preferred: int  # tokens to fill a micro-batch to
    limit: int  # tokens that fit; a larger group is split
    chunk: int  # scored tokens whose logits are computed at once
    recompute: bool = False
    flat: bool = False  # whether attention needs no view


def choose(model: Snapshot, config: TrainingConfig, spare_bytes: int, lengths: np.ndarray, training: bool) -> Budget:
    """`lengths` are those of the batch's sequences."""
    longest = int(lengths.max(initial=0))
    spec, size = model.spec, model.compute_dtype.itemsize
    platform, tensor = sharding.platform(model.mesh), sharding.shard_count(model.mesh, "heads")
    logits = 4 * spec.vocab_size // tensor
    chunk = min(LARGEST_CHUNK[platform], max(floor_power_of_two(spare_bytes / 16 / logits), 16))

    # Bytes a token: each layer's products and attention output, and what one layer needs while it runs.
    products, views = [], []
    for layer in spec.layers:
        projected, mixed = layer.mixer.widths
        products.append(size * (2 * spec.dim + (projected + 2 * layer.mlp.width * layer.mlp.active) // tensor))
        views.append(size * SLOTS_PER_TOKEN * mixed // tensor)
    working = 4 * max(products) + 8 * max(views)
    keeping = working + sum(products) + sum(views) + logits * (3 if spec.logit_cap else 1)
    recomputing = working + len(spec.layers) * spec.dim * size if training else working
    room = (spare_bytes - 3 * chunk * logits) / PADDING_ALLOWANCE

    recompute = config.recompute
    if recompute is None:
        recompute = room / keeping < max(longest, config.micro_batch_tokens or FEWEST_EFFICIENT_TOKENS[platform])
    flat = platform == "cpu" and _is_faster_flat(spec, lengths)
    if config.micro_batch_tokens:
        return Budget(config.micro_batch_tokens, config.micro_batch_tokens, chunk, recompute, flat)
    per_token = keeping if training and not recompute else recomputing
    require(
        room >= longest * per_token,
        f"A sequence of {longest} tokens needs {(spare_bytes - room + longest * per_token) / 2**30:.1f} GiB, "
        f"and a device has {spare_bytes / 2**30:.1f} GiB left. Use shorter sequences, LoRA or more devices.",
    )
    limit = int(room / per_token)
    return Budget(min(PREFERRED_TOKENS[platform], limit), limit, chunk, recompute, flat)


def _is_faster_flat(spec: ModelSpec, lengths: np.ndarray) -> bool:
    """On a CPU, a view's few large products win only on short sequences of like length."""
    longest = lengths.max(initial=0)
    even = longest <= QUERY_BLOCK and lengths.sum() >= 0.9 * longest * len(lengths)
    return not even and all(isinstance(x.mixer, AttentionSpec) and x.mixer.rule.fused for x in spec.layers)
