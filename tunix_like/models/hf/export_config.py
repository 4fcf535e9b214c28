"""Makes the config.json and generation_config.json of an export."""

from tunix_like.models.families.common import Config
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_template import turn_end_ids
from tunix_like.models.source import Source

# An export holds no code, and may hold its weights in other files than its source did. It does
# not tell where that lay.
KEYS_LEFT_OUT = ("auto_map", "transformers_weights", "_name_or_path")


def model_config(stored: Config, dtype: str) -> Config:
    """Returns the source's config, with the type and RoPE spelled for transformers 4 and 5."""
    types = {"dtype": dtype, "torch_dtype": dtype}
    complete = files.complete_config(stored)
    config: Config = _passed_on(stored) | types
    if text_config := stored.get("text_config"):
        older_rope = _older_rope(text_config, complete["text_config"])
        return config | {"text_config": config["text_config"] | types | older_rope}
    return config | _older_rope(stored, complete)


def _passed_on(stored: Config) -> Config:
    """Returns a config without `KEYS_LEFT_OUT`, also in its parts, such as a vision tower's."""
    return {
        key: _passed_on(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if key not in KEYS_LEFT_OUT
    }


def _older_rope(stored: Config, complete: Config) -> Config:
    """transformers 4 ignores `rope_parameters`, and would silently use its defaults."""
    if not stored.get("rope_parameters"):
        return {}
    rope = complete["rope_parameters"]
    older = {}
    if "rope_theta" not in rope:  # There are settings for each kind of layer.
        if complete["model_type"] != "gemma3_text":  # Version 4 has no other such family.
            return {}
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_scaled = rope.get("rope_type", "default") != "default"
    older["rope_theta"] = rope["rope_theta"]
    older["rope_scaling"] = scaling if is_scaled else None
    return older


def generation_config(source: Source, tokenizer: files.Tokenizer) -> Config:
    """Returns the source's settings, with every token at which our own sampler stops."""
    generation = dict(source.generation_config)
    if not generation:
        for key in ("bos_token_id", "pad_token_id"):
            if source.config.get(key) is not None:
                generation[key] = source.config[key]
    # With this key, transformers 4 may go by config.json instead.
    generation.pop("_from_model_config", None)
    # The source's own come first, since transformers pads with the first if it has no pad token.
    own_ids = files.stop_ids(generation)
    further_ids = source.stop_ids.union(turn_end_ids(tokenizer)) - own_ids
    generation["eos_token_id"] = [*sorted(own_ids), *sorted(further_ids)] or None
    return generation
