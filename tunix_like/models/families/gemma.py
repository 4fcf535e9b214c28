"""Gemma 2, 3 and 4."""

from typing import Any

from tunix_like.errors import require
from tunix_like.models.families.common import (
    Config,
    attention,
    dense_layers,
    layer_kinds,
    mlp,
    model,
    only,
    whole_heads_rotate,
)
from tunix_like.models.spec import LayerSpec, ModelSpec
from tunix_like.registry import register_family


def _gemma(config: Config, layers: list[LayerSpec], **settings: Any) -> ModelSpec:
    whole_heads_rotate(config)
    scale, cap = config["hidden_size"] ** 0.5, config["final_logit_softcapping"]
    return model(
        config,
        layers,
        norms_after=True,
        embedding_scale=scale,
        logit_cap=cap,
        overflows_float16=True,
        **settings,
    )


@register_family("gemma2")
def gemma2(config: Config) -> ModelSpec:
    return _gemma(
        config, dense_layers(config, scale=config["query_pre_attn_scalar"] ** -0.5), norm_offset=1.0
    )


@register_family("gemma3_text")
def gemma3(config: Config) -> ModelSpec:
    only(config, "attn_logit_softcapping", None)
    return _gemma(
        config,
        dense_layers(config, scale=config["query_pre_attn_scalar"] ** -0.5, qk_norm=True),
        norm_offset=1.0,
    )


@register_family("gemma3")
def gemma3_with_vision(config: Config) -> ModelSpec:
    """transformers caps the logits of the text model alone, and not of the one that holds it."""
    return gemma3(config | {"final_logit_softcapping": None})


@register_family("gemma4")
@register_family("gemma4_text")
def gemma4(config: Config) -> ModelSpec:
    """Each of the last layers reads the keys and values of the latest layer of its kind that has its own."""
    only(config, "enable_moe_block", False)
    only(config, "attention_k_eq_v", False)
    only(config, "attn_logit_softcapping", None)
    if config["hidden_size_per_layer_input"]:
        only(config, "vocab_size_per_layer_input", config["vocab_size"])
    changes = {
        int(index): changed for index, changed in (config.get("per_layer_config") or {}).items()
    }
    others = {key for changed in changes.values() for key in changed} - {
        "head_dim",
        "num_key_value_heads",
    }
    require(
        not others,
        f"per_layer_config in config.json changes {sorted(others)}, which is not supported.",
    )
    kinds, layers, lenders = layer_kinds(config), [], {}
    for i, kind in enumerate(kinds):
        borrows = i >= len(kinds) - config["num_kv_shared_layers"]
        if not borrows:
            lenders[kind] = i
        mixer = attention(
            config | changes.get(i, {}), kind, 1.0, qk_norm=True, value_norm=True, borrows=borrows
        )
        width = config["intermediate_size"] * (
            2 if borrows and config["use_double_wide_mlp"] else 1
        )
        layers.append(
            LayerSpec(
                mixer=mixer, mlp=mlp(config, width=width), lender=lenders[kind] if borrows else None
            )
        )
    settings = {"layer_input_dim": config["hidden_size_per_layer_input"] or 0, "layer_scales": True}
    # The published checkpoints also hold keys and values for the layers that borrow theirs.
    return _gemma(config, layers, unused_weights=r"self_attn\.[kv]_(proj|norm)\.", **settings)
