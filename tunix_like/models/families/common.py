"""Builds the parts of a `ModelSpec` from the config keys that most families spell alike.

Where a function takes `**settings`, they are fields of the spec that it returns.
"""

from collections.abc import Sequence
from typing import Any, get_args

from tunix_like.errors import require
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.rope import Rope
from tunix_like.models.spec import Activation, AttentionSpec, LayerSpec, MLPSpec, ModelSpec

# config.json, or its text_config, with the defaults of its transformers class filled in.
Config = dict[str, Any]

GEMMA_ONLY_KEYS = ("attn_logit_softcapping", "hidden_activation")


def only(config: Config, key: str, *supported: Any, file: str = "config.json") -> None:
    """Refuses a setting whose value is not one of `supported`. A missing setting is accepted."""
    value = config.get(key, supported[0])
    listing = ", ".join(map(repr, supported))
    require(
        value in supported, f"{key}={value!r} in {file} is not supported. Supported: {listing}."
    )


def llama_like(config: Config) -> Config:
    """Drops Gemma's settings, which transformers ignores in a Llama, Mistral or Qwen config."""
    return {key: value for key, value in config.items() if key not in GEMMA_ONLY_KEYS}


def whole_heads_rotate(config: Config) -> None:
    """Refuses a partial RoPE, in a family for which transformers implements none."""
    rope = config["rope_parameters"]
    # The config has one set of parameters, or a set for each kind of layer.
    parameter_sets = [rope] if "rope_type" in rope else rope.values()
    for parameters in parameter_sets:
        if isinstance(parameters, dict) and parameters["rope_type"] != "proportional":
            only(parameters, "partial_rotary_factor", 1.0, None)


def layer_kinds(config: Config) -> list[str]:
    """Returns each layer's kind, such as "full_attention" or "sliding_attention".

    Without `layer_types`, a sliding window applies to every layer.
    """
    if config.get("layer_types"):
        return config["layer_types"]
    kind = "sliding_attention" if config.get("sliding_window") else "full_attention"
    return [kind] * config["num_hidden_layers"]


def attention(
    config: Config, kind: str, scale: float | None = None, **settings: Any
) -> AttentionSpec:
    """Returns the attention of a layer of this kind. The default scale is 1 / sqrt(head size)."""
    only({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    only(config, "attention_dropout", 0.0)
    only(config, "is_causal", True)
    only(config, "use_bidirectional_attention", None, False, "vision")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    window = None
    if kind == "sliding_attention":
        window = config.get("sliding_window")
        require(window, "layer_types in config.json has sliding_attention, but no sliding_window.")
    options = AttentionOptions(
        scale=scale or head_dim**-0.5,
        window=window,
        soft_cap=config.get("attn_logit_softcapping"),
    )

    has_bias = config.get("attention_bias", False)
    settings.setdefault("qkv_bias", has_bias)
    settings.setdefault("out_bias", has_bias)
    # The config has RoPE parameters for each kind of layer, or one set for all.
    rope_parameters = config["rope_parameters"].get(kind, config["rope_parameters"])
    return AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        options=options,
        rope=Rope.from_config(rope_parameters, head_dim),
        **settings,
    )


def mlp(config: Config, **settings: Any) -> MLPSpec:
    """Returns a gated MLP, by default with the config's width and activation."""
    activation_key = "hidden_activation" if "hidden_activation" in config else "hidden_act"
    only(config, activation_key, *get_args(Activation))
    settings.setdefault("width", config["intermediate_size"])
    settings.setdefault("activation", config[activation_key])
    return MLPSpec(**settings)


def model(config: Config, layers: Sequence[LayerSpec], **settings: Any) -> ModelSpec:
    """Returns the whole model, with these layers."""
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
    """Returns the layers of a model in which each has attention and the same MLP."""
    only(config, "per_layer_config", None, {})
    mlp_spec = mlp(config, bias=mlp_bias)
    return [
        LayerSpec(mixer=attention(config, kind, **attention_settings), mlp=mlp_spec)
        for kind in layer_kinds(config)
    ]
