"""Qwen2 and 2.5, Qwen3 with and without experts, and Qwen3.5."""

from dataclasses import replace

from tunix_like.models.families.common import (
    Config,
    attention,
    dense_layers,
    layer_kinds,
    llama_like,
    mlp,
    model,
    only,
    whole_heads_rotate,
)
from tunix_like.models.spec import DeltaSpec, LayerSpec, ModelSpec
from tunix_like.registry import register_family


@register_family("qwen2")
def qwen2(config: Config) -> ModelSpec:
    whole_heads_rotate(config)
    return model(config, dense_layers(llama_like(config), qkv_bias=True, out_bias=False))


@register_family("qwen3")
def qwen3(config: Config) -> ModelSpec:
    whole_heads_rotate(config)
    return model(config, dense_layers(llama_like(config), qk_norm=True))


@register_family("qwen3_moe")
def qwen3_moe(config: Config) -> ModelSpec:
    whole_heads_rotate(config)
    config = llama_like(config) | {"layer_types": None}  # a window applies to every layer
    routed = mlp(
        config,
        width=config["moe_intermediate_size"],
        experts=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        renormalize=config["norm_topk_prob"],
    )
    layers = [
        layer
        if i in (config["mlp_only_layers"] or ()) or (i + 1) % config["decoder_sparse_step"]
        else replace(layer, mlp=routed)
        for i, layer in enumerate(dense_layers(config, qk_norm=True))
    ]
    return model(config, layers)


@register_family("qwen3_5")
@register_family("qwen3_5_text")
def qwen3_5(config: Config) -> ModelSpec:
    """For text alone, its three-axis RoPE is the ordinary one."""
    only(config, "hidden_act", "silu")
    only(config, "per_layer_config", None, {})
    config = llama_like(config) | {"sliding_window": None}
    delta = DeltaSpec(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
    )
    mixers = [
        delta
        if kind == "linear_attention"
        else attention(config, kind, qk_norm=True, output_gate=True)
        for kind in layer_kinds(config)
    ]
    return model(
        config,
        [LayerSpec(mixer=mixer, mlp=mlp(config)) for mixer in mixers],
        norm_offset=1.0,
        unused_weights=r"^mtp\.",
    )
