"""The config keys that most families spell alike."""

from typing import Any

from tunix_like.errors import require
from tunix_like.kernels.rule import Rule
from tunix_like.models.rope import Rope
from tunix_like.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec

# config.json, with the defaults of its transformers class filled in.
Config = dict[str, Any]


def only(config: Config, key: str, *supported: Any, file: str = "config.json") -> None:
    """Refuses a setting that would change the model in a way that is not implemented."""
    value = config.get(key, supported[0])
    require(
        value in supported,
        f"{key}={value!r} in {file} is not supported. Supported: {', '.join(map(repr, supported))}.",
    )


def attention(config: Config, **settings: Any) -> AttentionSpec:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=head_dim,
        rule=Rule(head_dim**-0.5),
        rope=Rope.from_config(config["rope_parameters"], head_dim),
        **settings,
    )


def dense_model(config: Config, mixer: AttentionSpec, mlp_bias: bool = False) -> ModelSpec:
    only(config, "hidden_act", "silu")
    only(config, "attention_dropout", 0.0)
    return ModelSpec(
        vocab_size=config["vocab_size"],
        dim=config["hidden_size"],
        layers=(LayerSpec(mixer=mixer, mlp=MLPSpec(width=config["intermediate_size"], bias=mlp_bias)),)
        * config["num_hidden_layers"],
        norm_eps=config["rms_norm_eps"],
        tied_embeddings=config["tie_word_embeddings"],
        max_positions=config["max_position_embeddings"],
    )
