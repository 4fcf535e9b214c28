"""Qwen2, Qwen2.5 and the dense Qwen3."""

from tunix_like.models.families.common import Config, attention, dense_model, only
from tunix_like.models.spec import ModelSpec
from tunix_like.registry import register_family


@register_family("qwen2")
def qwen2(config: Config) -> ModelSpec:
    only(config, "use_sliding_window", False)
    return dense_model(config, attention(config, qkv_bias=True))


@register_family("qwen3")
def qwen3(config: Config) -> ModelSpec:
    only(config, "use_sliding_window", False)
    bias = config["attention_bias"]
    return dense_model(config, attention(config, qkv_bias=bias, out_bias=bias, qk_norm=True))
