"""Writes a tokenizer so that transformers 4, transformers 5 and llama.cpp all read the same one."""

import copy
import json
from pathlib import Path
from typing import Any

from tunix_like.models.hf import sentence_pieces
from tunix_like.models.hf.chat_fallbacks import exported_template
from tunix_like.models.hf.chat_template import ChatTemplate
from tunix_like.models.hf.folder import Tokenizer, adds_bos, read_json

# llama.cpp reads no generation_config.json. It stops at the tokenizer's end token, and at tokens with these names.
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


def write(
    tokenizer: Tokenizer,
    folder: Path,
    source_pieces: bytes | None,
    generates: bool,
    vocab_size: int,
) -> None:
    """Writes the tokenizer, and the chat template that training used.

    Args:
        source_pieces: The tokenizer.model of the folder that the model came from, if it had one.
        generates: False for a reward model, whose end token closes the texts that it scores and so must stay.
        vocab_size: The number of tokens that the model has embeddings for.
    """
    as_trained = copy.copy(tokenizer)
    as_trained.chat_template = exported_template(tokenizer)
    as_trained.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = read_json(path) | _portable_settings(tokenizer)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    for key in (
        "auto_map",
        "is_local",
        "local_files_only",
    ):  # they describe the source, not the export
        config.pop(key, None)

    if (tokenizer.pad_token_id or 0) >= vocab_size:  # we never embed padding, but transformers does
        config["pad_token"] = tokenizer.eos_token
    ends = ChatTemplate(tokenizer).end_tokens if generates else []
    if unknown := [
        end for end in ends if end != tokenizer.eos_token and end not in ENDS_KNOWN_TO_LLAMA_CPP
    ]:
        config["eos_token"] = unknown[0]
        _keep_eos_in_templates(folder, tokenizer.eos_token)
    path.write_text(json.dumps(config, indent=2))
    _write_sentence_pieces(tokenizer, folder, source_pieces)


def _portable_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """What transformers 5 takes from tokenizer.json or assumes, and the others look for in tokenizer_config.json."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a name that both versions know
        # Version 4 would add token_type_ids, which `generate` refuses.
        "model_input_names": tokenizer.model_input_names,
        "add_bos_token": adds_bos(tokenizer),
        "added_tokens_decoder": {
            str(i): token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()
        },
    }
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    if hasattr(
        pre_tokenizer, "add_prefix_space"
    ):  # version 4 overwrites it with the config's value
        settings["add_prefix_space"] = pre_tokenizer.add_prefix_space
    return settings


def _keep_eos_in_templates(folder: Path, eos_token: str | None) -> None:
    """A template that writes `eos_token` must go on writing the token that it wrote in training."""
    for path in folder.rglob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        if eos_token and "eos_token" in template:
            assignment = f"{{% set eos_token = {json.dumps(eos_token, ensure_ascii=False)} %}}\n"
            path.write_text(assignment + template, encoding="utf-8")


def _write_sentence_pieces(tokenizer: Tokenizer, folder: Path, source_pieces: bytes | None) -> None:
    """llama.cpp needs a tokenizer.model for Gemma 2, and prefers one elsewhere, so it must be the right one."""
    own = Path(tokenizer.name_or_path, "tokenizer.model")
    for pieces in (source_pieces, own.read_bytes() if own.is_file() else None):
        if pieces and sentence_pieces.describes(pieces, tokenizer.backend_tokenizer):
            (folder / "tokenizer.model").write_bytes(pieces)
            return
