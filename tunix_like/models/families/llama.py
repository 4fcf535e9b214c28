"""Llama 2 and 3, Mistral, and models that share their architecture, such as SmolLM2."""

from tunix_like.models.families.common import Config, dense_layers, model, only
from tunix_like.models.spec import ModelSpec
from tunix_like.registry import register_family


@register_family("llama")
def llama(config: Config) -> ModelSpec:
    only(config, "rope_interleaved", False)
    return model(config, dense_layers(config | {"sliding_window": None}, config["mlp_bias"]))


@register_family("mistral")
def mistral(config: Config) -> ModelSpec:
    return model(config, dense_layers(config | {"attention_bias": False}))
