"""Gemma 2, 3 and 4."""

from typing import Any

from tunix_like.errors import require
from tunix_like.models.families import common
from tunix_like.models.families.common import Config, only
from tunix_like.models.spec import LayerSpec, ModelSpec
from tunix_like.registry import register_family

SUPPORTED_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def _gemma_model(config: Config, layers: list[LayerSpec], **settings: Any) -> ModelSpec:
    """Returns the whole model, with the settings that every Gemma shares."""
    common.whole_heads_rotate(config)
    return common.model(
        config,
        layers,
        norms_after=True,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=config["final_logit_softcapping"],
        overflows_float16=True,
        **settings,
    )


@register_family("gemma2")
def gemma2(config: Config) -> ModelSpec:
    """Gemma 2 has its own attention scale, and norms that multiply by 1 + weight."""
    layers = common.dense_layers(config, scale=config["query_pre_attn_scalar"] ** -0.5)
    return _gemma_model(config, layers, norm_offset=1.0)


@register_family("gemma3_text")
def gemma3(config: Config) -> ModelSpec:
    """Gemma 3 normalizes queries and keys, where Gemma 2 soft-caps the attention scores."""
    only(config, "attn_logit_softcapping", None)
    scale = config["query_pre_attn_scalar"] ** -0.5
    layers = common.dense_layers(config, scale=scale, qk_norm=True)
    return _gemma_model(config, layers, norm_offset=1.0)


@register_family("gemma3")
def gemma3_with_vision(config: Config) -> ModelSpec:
    """transformers caps the logits of the text-only model, but not those of the multimodal one."""
    return gemma3(config | {"final_logit_softcapping": None})


@register_family("gemma4")
@register_family("gemma4_text")
def gemma4(config: Config) -> ModelSpec:
    """Gemma 4 adds an embedding for each layer, and layers that share a KV cache."""
    only(config, "enable_moe_block", False)
    only(config, "attention_k_eq_v", False)
    only(config, "attn_logit_softcapping", None)
    if config["hidden_size_per_layer_input"]:
        only(config, "vocab_size_per_layer_input", config["vocab_size"])
    return _gemma_model(
        config,
        _gemma4_layers(config),
        layer_input_dim=config["hidden_size_per_layer_input"] or 0,
        layer_scales=True,
        # The published checkpoints also hold key and value weights for the layers that share.
        unused_weights=r"self_attn\.[kv]_(proj|norm)\.",
    )


def _gemma4_layers(config: Config) -> list[LayerSpec]:
    """Returns the layers, of which the last `num_kv_shared_layers` compute no keys or values.

    Each of those reads the keys and values of the latest layer of its kind that has its own.
    """
    overrides = _per_layer_overrides(config)
    kinds = common.layer_kinds(config)
    first_shared_layer = len(kinds) - config["num_kv_shared_layers"]
    latest_layer_with_kv: dict[str, int] = {}  # by kind
    layers = []
    for index, kind in enumerate(kinds):
        shares_kv = index >= first_shared_layer
        layer_config = config | overrides.get(index, {})
        mixer = common.attention(
            layer_config, kind, scale=1.0, qk_norm=True, value_norm=True, reuses_kv=shares_kv
        )
        mlp_width = config["intermediate_size"]
        if shares_kv and config["use_double_wide_mlp"]:
            mlp_width *= 2
        mlp = common.mlp(config, width=mlp_width)

        if shares_kv:
            require(
                kind in latest_layer_with_kv,
                f"num_kv_shared_layers={config['num_kv_shared_layers']} in config.json has layer "
                f"{index} reuse keys and values, but no earlier {kind!r} layer has its own. "
                "Lower num_kv_shared_layers, or correct layer_types.",
            )
            layers.append(LayerSpec(mixer=mixer, mlp=mlp, kv_layer=latest_layer_with_kv[kind]))
        else:
            layers.append(LayerSpec(mixer=mixer, mlp=mlp))
            latest_layer_with_kv[kind] = index
    return layers


def _per_layer_overrides(config: Config) -> dict[int, Config]:
    """Returns the settings that `per_layer_config` changes, by the index of the layer."""
    overrides = {}
    changed_keys: set[str] = set()
    for index, settings in (config.get("per_layer_config") or {}).items():
        overrides[int(index)] = settings
        changed_keys.update(settings)
    unsupported = sorted(changed_keys - SUPPORTED_PER_LAYER_KEYS)
    require(
        not unsupported,
        f"per_layer_config in config.json changes {unsupported}, which is not supported.",
    )
    return overrides
