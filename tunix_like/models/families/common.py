"""The config keys that most families spell alike."""

from collections.abc import Sequence
from typing import Any, get_args

from tunix_like.errors import require
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.rope import Rope
from tunix_like.models.spec import Activation, AttentionSpec, LayerSpec, MLPSpec, ModelSpec

# config.json, or its text_config, with the defaults of its transformers class filled in.
Config = dict[str, Any]


def only(config: Config, key: str, *supported: Any, file: str = "config.json") -> None:
    """Refuses a setting that would change the model in a way that is not implemented."""
    value = config.get(key, supported[0])
    require(
        value in supported,
        f"{key}={value!r} in {file} is not supported. Supported: {', '.join(map(repr, supported))}.",
    )


def llama_like(config: Config) -> Config:
    """The config of a Llama, Mistral or Qwen model, less Gemma's settings, which transformers ignores there."""
    return {
        key: value
        for key, value in config.items()
        if key not in ("attn_logit_softcapping", "hidden_activation")
    }


def whole_heads_rotate(config: Config) -> None:
    """Refuses a partial RoPE in a family for which transformers has none."""
    rope = config["rope_parameters"]
    for parameters in [rope] if "rope_type" in rope else rope.values():
        if isinstance(parameters, dict) and parameters["rope_type"] != "proportional":
            only(parameters, "partial_rotary_factor", 1.0, None)


def layer_kinds(config: Config) -> list[str]:
    """Without `layer_types`, a window applies to every layer."""
    every = "sliding_attention" if config.get("sliding_window") else "full_attention"
    return config.get("layer_types") or [every] * config["num_hidden_layers"]


def attention(
    config: Config, kind: str, scale: float | None = None, **settings: Any
) -> AttentionSpec:
    only({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    only(config, "attention_dropout", 0.0)
    only(config, "is_causal", True)
    only(config, "use_bidirectional_attention", None, False, "vision")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    biases: dict[str, Any] = dict.fromkeys(
        ("qkv_bias", "out_bias"), config.get("attention_bias", False)
    )
    window = config.get("sliding_window") if kind == "sliding_attention" else None
    require(
        window or kind == "full_attention",
        "layer_types in config.json has sliding_attention, but no sliding_window.",
    )
    return AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        options=AttentionOptions(
            scale or head_dim**-0.5, window, config.get("attn_logit_softcapping")
        ),
        rope=Rope.from_config(
            config["rope_parameters"].get(kind, config["rope_parameters"]), head_dim
        ),
        **biases | settings,
    )


def mlp(config: Config, **settings: Any) -> MLPSpec:
    key = "hidden_activation" if "hidden_activation" in config else "hidden_act"
    only(config, key, *get_args(Activation))
    return MLPSpec(**{"width": config["intermediate_size"], "activation": config[key]} | settings)


def model(config: Config, layers: Sequence[LayerSpec], **settings: Any) -> ModelSpec:
    return ModelSpec(
        vocab_size=config["vocab_size"],
        dim=config["hidden_size"],
        layers=tuple(layers),
        norm_eps=config["rms_norm_eps"],
        tied_embeddings=config["tie_word_embeddings"],
        max_positions=config["max_position_embeddings"],
        **settings,
    )


def dense_layers(
    config: Config, mlp_bias: bool = False, **attention_settings: Any
) -> list[LayerSpec]:
    only(config, "per_layer_config", None, {})
    feed_forward = mlp(config, bias=mlp_bias)
    return [
        LayerSpec(mixer=attention(config, kind, **attention_settings), mlp=feed_forward)
        for kind in layer_kinds(config)
    ]
