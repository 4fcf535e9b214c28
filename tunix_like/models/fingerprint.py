"""Tells one model from another, by its weights, its config and its tokenizer."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from tunix_like import digests
from tunix_like.devices import arrays, sharding
from tunix_like.devices.programs import program
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import group_by_layer, ungroup

# These say how a config was saved, and nothing of what the model computes.
SAVING_DETAILS = {"transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache"}
# Tokenizers of one vocabulary whose rules differ cut this text differently.
PROBE = "  Hello, World's 12345.6 ﬁne Café e\u0301 日本語!\n\n\tdef f(x):  return x+1 \r\n"


def fingerprint(model: LanguageModel) -> int:
    """Returns a sum of the weights' bits. Being a sum of integers, it is the same on any mesh."""
    groups = _checksums_by_layer(model, model.variables())
    return sum(sum(group.values()) % 2**32 for group in groups.values())


def base_checksums(model: LanguageModel) -> dict[str, int]:
    """Returns such a sum for each `nnx.Param` that is no adapter."""
    return ungroup(_checksums_by_layer(model, base_weights(model)))


def frozen_checksum(model: LanguageModel, trained: Collection[str]) -> int:
    """Returns a sum over the untrained weights, which is the same in float32 and in bfloat16."""
    frozen = {name: weight for name, weight in base_weights(model).items() if name not in trained}
    return sum(ungroup(_checksums_by_layer(model, frozen, rounded=True)).values())


def base_weights(model: LanguageModel) -> dict[str, nnx.Variable]:
    """Returns each `nnx.Param` that is no adapter."""
    return {
        name: variable
        for name, variable in model.variables().items()
        if isinstance(variable, nnx.Param) and not isinstance(variable, nnx.LoRAParam)
    }


def _checksums_by_layer(
    model: LanguageModel, variables: Mapping[str, nnx.Variable], rounded: bool = False
) -> dict[str, dict[str, int]]:
    values = {
        name: variable.get_value()
        for name, variable in variables.items()
        if jnp.issubdtype(variable.get_value().dtype, jnp.number)
    }
    with sharding.using(model.mesh):
        groups = {
            name: _checksums(group, rounded) for name, group in group_by_layer(values).items()
        }
        return jax.tree.map(int, arrays.fetch(groups))


@program(static=("rounded",))
def _checksums(weights: dict[str, jax.Array], rounded: bool) -> dict[str, jax.Array]:
    def checksum(weight: jax.Array) -> jax.Array:
        weight = weight.astype(jnp.float32)
        if rounded:  # This is bfloat16's precision. XLA would drop a cast there and back.
            weight = jax.lax.reduce_precision(weight, exponent_bits=8, mantissa_bits=7)
        bits = jax.lax.bitcast_convert_type(weight, jnp.uint32)
        return (bits ^ (bits >> 16)).sum()  # The low bits of a widened bfloat16 are all zero.

    return jax.tree.map(checksum, weights)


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
