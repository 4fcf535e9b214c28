"""Tells one model from another: its weights, its config and its tokenizer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tunix_like import digests
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Snapshot, Weights

# These say how a config was saved, and nothing of what the model computes.
SAVING_DETAILS = {"transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache"}
# Tokenizers of one vocabulary whose rules differ cut this text differently.
PROBE = "  Hello, World's 12345.6 ﬁne Café e\u0301 日本語!\n\n\tdef f(x):  return x+1 \r\n"


@program()
def _checksum(weights: Weights) -> jax.Array:
    bits = (
        jax.lax.bitcast_convert_type(w.astype(jnp.float32), jnp.uint32) for w in weights.values()
    )
    return sum(((x ^ (x >> 16)).sum() for x in bits), jnp.uint32(0))


def fingerprint(model: Snapshot) -> int:
    """A sum of the weights' bits. Being a sum of integers, it is the same on any mesh."""
    with sharding.using(model.mesh):
        return sum(
            map(
                int,
                arrays.fetch(
                    [_checksum(part.trained | part.frozen) for part in model.parts.values()]
                ),
            )
        )


def config_fingerprint(config: Mapping[str, Any]) -> int:
    return digests.of_data(
        {name: value for name, value in config.items() if name not in SAVING_DETAILS}
    )


def tokenizer_fingerprint(tokenizer: Tokenizer) -> int:
    """It goes by what the tokenizer does, since the files that describe it differ between versions of transformers."""
    rules = [
        tokenizer(PROBE, verbose=False)["input_ids"],
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
    ]
    return digests.of_data([digests.of_data(tokenizer.get_vocab()), *rules])
