"""Llama 2 and 3, Mistral, and models that share their architecture, such as SmolLM2."""

from tunix_like.models.families.common import (
    Config,
    dense_layers,
    llama_like,
    model,
    only,
    whole_heads_rotate,
)
from tunix_like.models.spec import ModelSpec
from tunix_like.registry import register_family


@register_family("llama")
def llama(config: Config) -> ModelSpec:
    only(config, "rope_interleaved", False)
    whole_heads_rotate(config)
    without_window = llama_like(config) | {"sliding_window": None, "layer_types": None}
    return model(config, dense_layers(without_window, config["mlp_bias"]))


@register_family("mistral")
def mistral(config: Config) -> ModelSpec:
    whole_heads_rotate(config)
    return model(config, dense_layers(llama_like(config) | {"attention_bias": False}))
