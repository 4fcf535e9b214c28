"""Writes a tokenizer so that transformers 4, transformers 5 and llama.cpp all read the same one."""

import copy
import json
from pathlib import Path

from tunix_like.models.hf import sentence_pieces
from tunix_like.models.hf.chat_fallbacks import exported_template
from tunix_like.models.hf.chat_template import ChatTemplate
from tunix_like.models.hf.folder import JsonObject, Tokenizer, adds_bos, read_json

# llama.cpp reads no generation_config.json. It stops at the tokenizer's EOS token, and at these.
ENDS_KNOWN_TO_LLAMA_CPP = frozenset(
    [
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|end|>",
        "<|endoftext|>",
        "</s>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
    ]
)
# These keys of tokenizer_config.json describe where the tokenizer came from, and not the export.
SOURCE_KEYS = ("auto_map", "is_local", "local_files_only")


def write(
    tokenizer: Tokenizer,
    folder: Path,
    source_pieces: bytes | None,
    generates: bool,
    vocab_size: int,
) -> None:
    """Writes the tokenizer, and the chat template that training used.

    Args:
        tokenizer: The tokenizer, which is not changed.
        folder: The folder to write to.
        source_pieces: The tokenizer.model of the folder that the model came from, if it had one.
        generates: False for a reward model, whose EOS token closes the texts that it scores and so
            must stay as it is.
        vocab_size: The number of tokens that the model has embeddings for.
    """
    as_trained = copy.copy(tokenizer)
    as_trained.chat_template = exported_template(tokenizer)
    as_trained.save_pretrained(folder)

    config_path = folder / "tokenizer_config.json"
    config = read_json(config_path) | _portable_settings(tokenizer)
    _rename_for_transformers_4(config)
    for key in SOURCE_KEYS:
        config.pop(key, None)
    if (tokenizer.pad_token_id or 0) >= vocab_size:  # we never embed padding, but transformers does
        config["pad_token"] = tokenizer.eos_token
    missed_end_token = _end_token_unknown_to_llama_cpp(tokenizer) if generates else None
    if missed_end_token is not None:
        config["eos_token"] = missed_end_token
        _pin_eos_in_templates(folder, tokenizer.eos_token)
    config_path.write_text(json.dumps(config, indent=2))

    _write_sentence_piece_model(tokenizer, folder, source_pieces)


def _portable_settings(tokenizer: Tokenizer) -> JsonObject:
    """Returns the settings that other readers look for in tokenizer_config.json.

    transformers 5 leaves them out, since it assumes them or takes them from tokenizer.json.
    """
    added_tokens = tokenizer.added_tokens_decoder
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a name that both versions know
        # Version 4 would add token_type_ids, which `generate` refuses.
        "model_input_names": tokenizer.model_input_names,
        "add_bos_token": adds_bos(tokenizer),
        "added_tokens_decoder": {
            str(token_id): token.__getstate__() for token_id, token in added_tokens.items()
        },
    }
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if hasattr(pre_tokenizer, "add_prefix_space"):
        # Version 4 overwrites the pre-tokenizer's value with the config's.
        settings["add_prefix_space"] = pre_tokenizer.add_prefix_space
    return settings


def _rename_for_transformers_4(config: JsonObject) -> None:
    """Moves the list and the dict of further special tokens to the keys that version 4 reads."""
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    named_tokens = config.pop("model_specific_special_tokens", None)
    if named_tokens:
        config["extra_special_tokens"] = named_tokens


def _end_token_unknown_to_llama_cpp(tokenizer: Tokenizer) -> str | None:
    """Returns the first token that ends a turn but at which llama.cpp would not stop, if any."""
    for token in ChatTemplate(tokenizer).end_tokens:
        if token != tokenizer.eos_token and token not in ENDS_KNOWN_TO_LLAMA_CPP:
            return token
    return None


def _pin_eos_in_templates(folder: Path, eos_token: str | None) -> None:
    """Makes a template that writes `eos_token` go on writing the token that it did in training."""
    if not eos_token:
        return
    assignment = f"{{% set eos_token = {json.dumps(eos_token, ensure_ascii=False)} %}}\n"
    for path in folder.rglob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        if "eos_token" in template:
            path.write_text(assignment + template, encoding="utf-8")


def _write_sentence_piece_model(
    tokenizer: Tokenizer, folder: Path, source_pieces: bytes | None
) -> None:
    """Copies the model's or the tokenizer's tokenizer.model, if either matches the tokenizer.

    llama.cpp needs that file for Gemma 2, and prefers it elsewhere, so it must be the right one.
    """
    candidates = [source_pieces]
    tokenizer_pieces = Path(tokenizer.name_or_path, "tokenizer.model")
    if tokenizer_pieces.is_file():
        candidates.append(tokenizer_pieces.read_bytes())
    for pieces in candidates:
        if pieces and sentence_pieces.describes(pieces, tokenizer.backend_tokenizer):
            (folder / "tokenizer.model").write_bytes(pieces)
            return
