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
from tunix_like.models.families.common import Config, only
from tunix_like.models.hf import sentence_pieces, staging

# A tokenizer of transformers. The class is not named, because importing it takes seconds.
Tokenizer = Any

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
# Of a repository's subfolders, only the one with further chat templates is read.
NESTED_FILES = ["*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt"]
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
HUB_SECONDS = 15


@functools.cache
def _transformers() -> Any:
    # It announces on import that there is no PyTorch, which nothing here needs.
    logging.getLogger("transformers").addFilter(
        lambda record: "PyTorch was not found" not in record.getMessage()
    )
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
        staging.finish_interrupted(path)
        return path
    require(
        not path.exists(),
        f"The model {str(name)!r} is a file. Give the folder that holds config.json.",
    )
    logging.getLogger("huggingface_hub.utils._http").addFilter(_is_news)
    silence = None
    try:
        silence = _why_the_hub_is_silent(str(name))
        options: Any = {
            "ignore_patterns": NESTED_FILES,
            "tqdm_class": _SlowOnly,
            "local_files_only": bool(silence),
        }
        return Path(
            huggingface_hub.snapshot_download(str(name), allow_patterns=patterns, **options)
        )
    except (
        hub_errors.IncompleteSnapshotError
    ) as error:  # whatever reads a missing file will name it
        return Path(error.snapshot_path)
    except hub_errors.HFValidationError as error:
        raise UserError(
            f"There is no model folder {str(name)!r}, and it is not a hub id either."
        ) from error
    except hub_errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{str(name)!r} is neither a folder nor a model on the hub. For a private one, run `hf auth login`."
        ) from error
    except (
        Exception
    ) as error:  # after its own retries, the hub passes on the errors of its HTTP and Xet clients
        reason = str(silence or error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{str(name)!r} is not a folder, and could not be downloaded: {reason}"
        ) from error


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
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    return content


def complete_config(stored: Config) -> Config:
    """A `config.json` with its class's defaults filled in and older spellings translated."""
    model_type = stored.get("model_type", "")
    registry.families[model_type]
    only(stored, "quantization_config", None)
    only(stored, "transformers_weights", None, "model.safetensors")
    only(stored, "is_causal", True)  # a family sees only the text_config, if there is one
    if (
        model_type not in _transformers().CONFIG_MAPPING
    ):  # a user's family that transformers does not know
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


def load_tokenizer(folder: Path, base: Path | None = None) -> Tokenizer:
    """From tokenizer.json or, where there is none, from a SentencePiece model.

    An adapter's folder may hold a whole tokenizer, or only settings such as a template. The rest is then its `base`'s.
    """
    places = [folder] if base is None or _has_vocabulary(folder) else [base, folder]
    require(_has_vocabulary(places[0]), f"{places[0]} has no tokenizer.json or tokenizer.model.")
    try:
        is_whole = places == [folder] and (folder / "tokenizer.json").is_file()
        return _from_json(folder) if is_whole else _assembled(places)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"tokenizer.json or another tokenizer file in {folder} is damaged: {error}"
        ) from error


def adds_bos(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer puts its BOS token before a text."""
    return tokenizer("a", verbose=False)["input_ids"][:1] == [tokenizer.bos_token_id]


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _from_json(folder: Path) -> Tokenizer:
    # `AutoTokenizer` rebuilds the tokenizer from its class, and can lose rules that the file holds.
    tokenizer = _transformers().PreTrainedTokenizerFast.from_pretrained(folder)
    if (
        not tokenizer.chat_template and (folder / "chat_template.json").is_file()
    ):  # where a processor keeps it
        tokenizer.chat_template = read_json(folder / "chat_template.json")["chat_template"]
    return tokenizer


def _assembled(places: list[Path]) -> Tokenizer:
    """The vocabulary of the first folder, with the settings of all of them. Later ones come first."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "additional_chat_templates").mkdir()
        settings: dict[str, Any] = {}
        for place in places:
            own = (
                read_json(place / "tokenizer_config.json")
                if (place / "tokenizer_config.json").is_file()
                else {}
            )
            if own.get("chat_template"):  # an earlier folder's file would win over it
                (scratch / "chat_template.jinja").unlink(missing_ok=True)
            settings |= own
            for path in (path for pattern in TOKENIZER_SETTINGS for path in place.glob(pattern)):
                shutil.copyfile(path, scratch / path.relative_to(place))
        (scratch / "tokenizer_config.json").write_text(json.dumps(settings))

        named: dict[str, str] = {}
        if (places[0] / "tokenizer.json").is_file():
            shutil.copyfile(places[0] / "tokenizer.json", scratch / "tokenizer.json")
        else:
            core, named = sentence_pieces.convert(places[0] / "tokenizer.model", settings)
            core.save(str(scratch / "tokenizer.json"))
        tokenizer = _from_json(scratch)
    tokenizer.add_special_tokens(
        {role: text for role, text in named.items() if not getattr(tokenizer, role)}
    )
    tokenizer.name_or_path = str(places[0])
    return tokenizer


def stop_ids(*configs: Config) -> frozenset[int]:
    found = [config.get("eos_token_id") for config in configs]
    return frozenset(
        i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids])
    )
