"""Finds a model's Hugging Face folder, and reads its config and its tokenizer."""

import functools
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from huggingface_hub import errors as hub_errors

import tunix_like.models.families  # noqa: F401  (registers them)
from tunix_like import buckets, registry
from tunix_like.errors import UserError, require
from tunix_like.log_filters import without_message
from tunix_like.models.families.common import Config, only
from tunix_like.models.hf import bucket_models, hub, sentence_pieces, staging

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast as Tokenizer
else:
    Tokenizer = Any  # importing the class takes seconds, so only type checkers do

JsonObject = dict[str, Any]

# Everything that is read from a model's folder, but for the weights.
SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
TOKENIZER_SETTING_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


@functools.cache
def _transformers() -> ModuleType:
    """Imports transformers, without its notice that PyTorch is missing: nothing here needs it."""
    with without_message("transformers", "PyTorch was not found"):
        import transformers

    return transformers


def locate(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    """Returns a model's folder. From a hub or a bucket, the files that match `patterns` come."""
    if buckets.is_remote(name):
        return bucket_models.download(str(name), patterns)
    path = Path(name).expanduser()
    if path.is_dir():
        staging.finish_interrupted(path)
        return path
    require(
        not path.exists(),
        f"The model {str(name)!r} is a file. Give the folder that holds config.json.",
    )
    return hub.download(str(name), patterns)


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """Returns whether `locate` would look for a model of this name on the hub."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(name))) and not Path(name).exists()


def read_json(path: Path) -> JsonObject:
    """Reads a file that must exist and hold a JSON object."""
    require(path.is_file(), f"{path} is missing.")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    return content


def complete_config(stored: Config) -> Config:
    """Returns a `config.json` with transformers' defaults filled in and old names translated."""
    model_type = stored.get("model_type", "")
    registry.families[model_type]  # the lookup raises for a family that is not registered
    only(stored, "quantization_config", None)
    only(stored, "transformers_weights", None, "model.safetensors")
    only(stored, "is_causal", True)  # a family sees only the text_config, if there is one
    if model_type not in _transformers().CONFIG_MAPPING:
        return stored  # a user's own family, which transformers does not know

    # transformers warns of RoPE settings that the family then refuses by name.
    rope_logger = logging.getLogger("transformers.modeling_rope_utils")
    previous_level = rope_logger.level
    rope_logger.setLevel(logging.ERROR)
    try:
        deep_copy = json.loads(json.dumps(stored))  # transformers changes nested settings in place
        return _transformers().AutoConfig.for_model(**deep_copy).to_dict()
    except (hub_errors.StrictDataclassError, KeyError, ValueError) as error:
        raise UserError(f"config.json is not valid for a {model_type} model: {error}") from error
    finally:
        rope_logger.setLevel(previous_level)


def stop_ids(*configs: Config) -> frozenset[int]:
    """Returns every id that any of the configs gives as its `eos_token_id`."""
    ids = set()
    for config in configs:
        eos = config.get("eos_token_id")
        if isinstance(eos, list):
            ids.update(eos)
        elif eos is not None:
            ids.add(eos)
    return frozenset(ids)


def load_tokenizer(folder: Path, base: Path | None = None) -> Tokenizer:
    """Loads a tokenizer from tokenizer.json or, where there is none, from a SentencePiece model.

    An adapter's folder may hold a whole tokenizer, or only settings such as a chat template. The
    rest then comes from `base`, the folder of its base model.
    """
    folders = [folder] if base is None or _has_vocabulary(folder) else [base, folder]
    require(_has_vocabulary(folders[0]), f"{folders[0]} has no tokenizer.json or tokenizer.model.")
    try:
        if (folder / "tokenizer.json").is_file():
            return _load_from_json(folder)
        return _assemble_tokenizer(folders)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"tokenizer.json or another tokenizer file in {folder} is damaged: {error}"
        ) from error


def adds_bos(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer puts its BOS token before a text."""
    token_ids = tokenizer("a", verbose=False)["input_ids"]
    return token_ids[:1] == [tokenizer.bos_token_id]


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _load_from_json(folder: Path) -> Tokenizer:
    # `AutoTokenizer` rebuilds the tokenizer from its class, and can lose rules that the file holds.
    tokenizer = _transformers().PreTrainedTokenizerFast.from_pretrained(folder)
    processor_template = folder / "chat_template.json"  # where a multimodal processor keeps it
    if not tokenizer.chat_template and processor_template.is_file():
        tokenizer.chat_template = read_json(processor_template)["chat_template"]
    return tokenizer


def _assemble_tokenizer(folders: list[Path]) -> Tokenizer:
    """Loads the vocabulary of the first folder, with the settings of all of them."""
    vocabulary_folder = folders[0]
    special_tokens: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        tokenizer_config = _merge_tokenizer_settings(folders, scratch)
        if (vocabulary_folder / "tokenizer.json").is_file():
            shutil.copyfile(vocabulary_folder / "tokenizer.json", scratch / "tokenizer.json")
        else:
            pieces_path = vocabulary_folder / "tokenizer.model"
            backend, special_tokens = sentence_pieces.convert(pieces_path, tokenizer_config)
            backend.save(str(scratch / "tokenizer.json"))
        tokenizer = _load_from_json(scratch)

    unset = {role: text for role, text in special_tokens.items() if not getattr(tokenizer, role)}
    tokenizer.add_special_tokens(unset)
    tokenizer.name_or_path = str(vocabulary_folder)
    return tokenizer


def _merge_tokenizer_settings(folders: list[Path], target: Path) -> JsonObject:
    """Copies the folders' tokenizer settings to `target`, where later ones override earlier ones.

    Returns the merged tokenizer_config.json.
    """
    (target / "additional_chat_templates").mkdir()
    merged_config: JsonObject = {}
    for folder in folders:
        config_path = folder / "tokenizer_config.json"
        config = read_json(config_path) if config_path.is_file() else {}
        if config.get("chat_template"):  # an earlier folder's template file would win over it
            (target / "chat_template.jinja").unlink(missing_ok=True)
        merged_config |= config
        for pattern in TOKENIZER_SETTING_FILES:
            for path in folder.glob(pattern):
                shutil.copyfile(path, target / path.relative_to(folder))
    (target / "tokenizer_config.json").write_text(json.dumps(merged_config))
    return merged_config
