"""Finds a model's Hugging Face folder, and reads everything in it but the weights."""

import functools
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors as hub_errors

import tunix_like.models.families  # noqa: F401  (registers them)
from tunix_like import registry
from tunix_like.errors import UserError, require
from tunix_like.models import sentence_pieces
from tunix_like.models.families.common import Config, only

# A tokenizer of transformers. The class is not named, because importing it takes seconds.
Tokenizer = Any

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
HUB_SECONDS = 15


@functools.cache
def _transformers() -> Any:
    # It announces on import that there is no PyTorch, which nothing here needs.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
    import transformers

    return transformers


class _SlowOnly(huggingface_hub.utils.tqdm):
    """A progress bar that stays hidden for files that are already cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def _is_news(record: logging.LogRecord) -> bool:
    """The hub reminds everyone without a token that a token would raise their rate limit."""
    return "unauthenticated requests" not in record.getMessage()


def locate(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    """A local folder as it is, or the cached copy of a hub repository's files that match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"The model {str(name)!r} is a file. Give the folder that holds config.json.")
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_news)
    silence = None
    try:
        silence = _why_the_hub_is_silent(str(name))
        options: Any = {"ignore_patterns": "*/*", "tqdm_class": _SlowOnly, "local_files_only": bool(silence)}
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, **options))
    except hub_errors.IncompleteSnapshotError as error:  # whatever reads a missing file will name it
        return Path(error.snapshot_path)
    except hub_errors.HFValidationError as error:
        raise UserError(f"There is no model folder {str(name)!r}, and it is not a hub id either.") from error
    except hub_errors.GatedRepoError as error:
        raise UserError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{str(name)!r} is neither a folder nor a model on the hub. For a private one, run `hf auth login`."
        ) from error
    except Exception as error:  # after its own retries, the hub passes on the errors of its HTTP and Xet clients
        reason = str(silence or error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{str(name)!r} is not a folder, and could not be downloaded: {reason}") from error


def _why_the_hub_is_silent(name: str) -> Exception | None:
    """A download first asks about the repository with no time limit, even if every file is cached."""
    try:
        huggingface_hub.model_info(name, timeout=HUB_SECONDS)
    except hub_errors.HfHubHTTPError:  # an answer, which the download will get too
        return None
    except Exception as error:
        return error
    return None


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path} is missing.")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def complete_config(stored: Config) -> Config:
    """A `config.json` with its class's defaults filled in and older spellings translated."""
    model_type = stored.get("model_type", "")
    registry.families[model_type]
    only(stored, "quantization_config", None)
    if model_type not in _transformers().CONFIG_MAPPING:  # a user's family that transformers does not know
        return stored
    logger = logging.getLogger("transformers.modeling_rope_utils")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it warns of RoPE settings that the family then refuses by name
    try:
        return _transformers().AutoConfig.for_model(**json.loads(json.dumps(stored))).to_dict()
    except (hub_errors.StrictDataclassError, KeyError, ValueError) as error:
        raise UserError(f"config.json is not valid for a {model_type} model: {error}") from error
    finally:
        logger.setLevel(level)


def load_tokenizer(folder: Path) -> Tokenizer:
    """From tokenizer.json or, where there is none, from a SentencePiece model."""
    has_json = (folder / "tokenizer.json").is_file()
    require(has_json or (folder / "tokenizer.model").is_file(), f"{folder} has no tokenizer.json or tokenizer.model.")
    try:
        # `AutoTokenizer` rebuilds the tokenizer from its class, and can lose rules that the file holds.
        tokenizer = (
            _transformers().PreTrainedTokenizerFast.from_pretrained(folder) if has_json else _from_pieces(folder)
        )
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"tokenizer.json or another tokenizer file in {folder} is damaged: {error}") from error
    if not tokenizer.chat_template and (folder / "chat_template.json").is_file():  # where a processor keeps it
        tokenizer.chat_template = read_json(folder / "chat_template.json")["chat_template"]
    return tokenizer


def _from_pieces(folder: Path) -> Tokenizer:
    core, named = sentence_pieces.convert(folder / "tokenizer.model")
    with tempfile.TemporaryDirectory() as name:
        for path in folder.glob("*"):
            if path.name in ("tokenizer_config.json", "chat_template.jinja"):
                shutil.copyfile(path, Path(name, path.name))
        core.save(str(Path(name, "tokenizer.json")))
        tokenizer = load_tokenizer(Path(name))
    tokenizer.add_special_tokens({role: text for role, text in named.items() if not getattr(tokenizer, role)})
    return tokenizer


def stop_ids(*configs: Config) -> frozenset[int]:
    found = [config.get("eos_token_id") for config in configs]
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))
