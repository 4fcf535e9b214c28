"""Llama 2 and 3, and models that share their architecture, such as SmolLM2."""

from tunix_like.models.families.common import Config, attention, dense_model, only
from tunix_like.models.spec import ModelSpec
from tunix_like.registry import register_family


@register_family("llama")
def llama(config: Config) -> ModelSpec:
    only(config, "rope_interleaved", False)
    bias = config["attention_bias"]
    return dense_model(config, attention(config, qkv_bias=bias, out_bias=bias), config["mlp_bias"])
