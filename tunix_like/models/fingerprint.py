"""Tells one model from another, by its weights, its config and its tokenizer."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from tunix_like import digests
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import group_by_layer

# These say how a config was saved, and nothing of what the model computes.
SAVING_DETAILS = {"transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache"}
# Tokenizers of one vocabulary whose rules differ cut this text differently.
PROBE = "  Hello, World's 12345.6 ﬁne Café e\u0301 日本語!\n\n\tdef f(x):  return x+1 \r\n"


def fingerprint(model: LanguageModel) -> int:
    """Returns a sum of the weights' bits. Being a sum of integers, it is the same on any mesh."""
    values = {
        name: variable.get_value()
        for name, variable in model.variables().items()
        if jnp.issubdtype(variable.get_value().dtype, jnp.number)
    }
    with sharding.using(model.mesh):
        checksums = arrays.fetch([_checksum(group) for group in group_by_layer(values).values()])
    return sum(int(checksum) for checksum in checksums)


@program()
def _checksum(weights: dict[str, jax.Array]) -> jax.Array:
    total = jnp.uint32(0)
    for weight in weights.values():
        bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
        total += (bits ^ (bits >> 16)).sum()  # The low bits of a widened bfloat16 are all zero.
    return total


def config_fingerprint(config: Mapping[str, object]) -> int:
    """Returns a digest of a model's config.json."""
    return digests.of_data(
        {name: value for name, value in config.items() if name not in SAVING_DETAILS}
    )


def tokenizer_fingerprint(tokenizer: Tokenizer) -> int:
    """Returns a digest of what a tokenizer does. Its files differ between library versions."""
    vocabulary = digests.of_data(tokenizer.get_vocab())
    probe_ids = tokenizer(PROBE, verbose=False)["input_ids"]
    return digests.of_data([vocabulary, probe_ids, tokenizer.bos_token_id, tokenizer.eos_token_id])
