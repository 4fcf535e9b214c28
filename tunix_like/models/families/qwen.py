"""Qwen2 and 2.5, Qwen3 with and without experts, and Qwen3.5."""

from dataclasses import replace

from tunix_like.models.families import common
from tunix_like.models.families.common import Config, only
from tunix_like.models.spec import AttentionSpec, DeltaSpec, LayerSpec, ModelSpec
from tunix_like.registry import register_family


@register_family("qwen2")
def qwen2(config: Config) -> ModelSpec:
    """Qwen2 is a Llama with biases on its query, key and value projections."""
    common.whole_heads_rotate(config)
    layers = common.dense_layers(common.llama_like(config), qkv_bias=True, out_bias=False)
    return common.model(config, layers)


@register_family("qwen3")
def qwen3(config: Config) -> ModelSpec:
    """Qwen3 is a Llama that normalizes its queries and keys."""
    common.whole_heads_rotate(config)
    layers = common.dense_layers(common.llama_like(config), qk_norm=True)
    return common.model(config, layers)


@register_family("qwen3_moe")
def qwen3_moe(config: Config) -> ModelSpec:
    """This is Qwen3 with a mixture of experts in every `decoder_sparse_step`-th layer."""
    common.whole_heads_rotate(config)
    config = common.llama_like(config) | {"layer_types": None}  # a window applies to every layer
    experts = common.mlp(
        config,
        width=config["moe_intermediate_size"],
        experts=config.get("num_local_experts") or config["num_experts"],
        active=config["num_experts_per_tok"],
        renormalize=config["norm_topk_prob"],
    )
    layers = common.dense_layers(config, qk_norm=True)
    always_dense = config["mlp_only_layers"] or ()
    for index, layer in enumerate(layers):
        if index not in always_dense and (index + 1) % config["decoder_sparse_step"] == 0:
            layers[index] = replace(layer, mlp=experts)
    return common.model(config, layers)


@register_family("qwen3_5")
@register_family("qwen3_5_text")
def qwen3_5(config: Config) -> ModelSpec:
    """Qwen3.5 mixes layers of the gated delta rule with layers of gated attention.

    For text alone, its three-axis RoPE is the ordinary one.
    """
    only(config, "hidden_act", "silu")
    only(config, "per_layer_config", None, {})
    config = common.llama_like(config) | {"sliding_window": None}
    delta_rule = DeltaSpec(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
    )
    layers = []
    for kind in common.layer_kinds(config):
        mixer: AttentionSpec | DeltaSpec = delta_rule
        if kind != "linear_attention":
            mixer = common.attention(config, kind, qk_norm=True, output_gate=True)
        layers.append(LayerSpec(mixer=mixer, mlp=common.mlp(config)))
    # The checkpoints also hold a head for multi-token prediction.
    return common.model(config, layers, norm_offset=1.0, unused_weights=r"^mtp\.")
