"""Llama 2 and 3, Mistral, and models that share their architecture, such as SmolLM2."""

from tunix_like.models.families import common
from tunix_like.models.families.common import Config, only
from tunix_like.models.spec import ModelSpec
from tunix_like.registry import register_family


@register_family("llama")
def llama(config: Config) -> ModelSpec:
    """A Llama has no sliding window, whatever its config says."""
    only(config, "rope_interleaved", False)
    common.whole_heads_rotate(config)
    config = common.llama_like(config) | {"sliding_window": None, "layer_types": None}
    layers = common.dense_layers(config, mlp_bias=config["mlp_bias"])
    return common.model(config, layers)


@register_family("mistral")
def mistral(config: Config) -> ModelSpec:
    """Mistral is a Llama that may have a sliding window, and that never has biases."""
    common.whole_heads_rotate(config)
    config = common.llama_like(config) | {"attention_bias": False}
    return common.model(config, common.dense_layers(config))
