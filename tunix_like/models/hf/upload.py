"""Uploads an export to the Hugging Face Hub."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tunix_like import buckets
from tunix_like.errors import UserError, require
from tunix_like.models.hf import adapter_config, model_card, staging
from tunix_like.models.hf import folder as files

UPLOADED = [*staging.MODEL_FILES, model_card.FILE]


def push_to_hub(folder: str | os.PathLike[str], repo_id: str, *, public: bool = False) -> str:
    """Uploads the model in a folder with its card, in one commit, and returns the repository's URL.

    No other file of the folder is sent. The model replaces any that the repository has.

    Args:
        folder: What `export` wrote, on disk or in a bucket.
        repo_id: The repository, such as "you/my-model". It is made if there is none.
        public: Unless this is true, a new repository is private, and a public one is refused.
    """
    require(
        buckets.is_remote(folder) or Path(folder).expanduser().is_dir(), f"{folder} is no folder."
    )
    local = files.locate(folder, UPLOADED)
    names = buckets.matching(buckets.local_files(local), UPLOADED)
    require(set(names) & set(staging.CONFIGS), f"{folder} holds no model and no adapter.")
    if adapter_config.CONFIG in names:
        base = files.read_json(local / adapter_config.CONFIG).get("base_model_name_or_path")
        require(
            files.is_hub_id(base or "/"),
            f"The adapter's base, {base}, is not on the hub, so nobody could load it from there. "
            "Upload the merged model.",
        )

    repo_id = prepare_repository(repo_id, public)
    with _explaining(repo_id):
        api = huggingface_hub.HfApi()
        present = api.list_repo_files(repo_id)
        if model_card.FILE in {*present} & {*names} and _would_lose_edits(repo_id, local):
            names.remove(model_card.FILE)
        outdated = set(buckets.matching(present, staging.MODEL_FILES))
        operations: list[huggingface_hub.CommitOperation] = [
            *(huggingface_hub.CommitOperationDelete(name) for name in sorted(outdated - {*names})),
            *(huggingface_hub.CommitOperationAdd(name, local / name) for name in names),
        ]
        api.create_commit(repo_id, operations, commit_message="Upload the model")
    return f"{api.endpoint}/{repo_id}"


def prepare_repository(repo_id: str, public: bool) -> str:
    """Makes the repository if there is none, and returns its full name. A run does this first."""
    require(
        str(repo_id).lower() not in ("true", "false"),
        f"push_to_hub takes the name of a repository, such as you/my-model, and not {repo_id}.",
    )
    require(
        huggingface_hub.get_token(),
        f"Uploading to {repo_id} needs a write token. Run `hf auth login`, or set HF_TOKEN.",
    )
    with _explaining(repo_id):
        api = huggingface_hub.HfApi()
        repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)  # With `exist_ok`, a token that only reads has passed.
        is_private = api.model_info(repo_id).private
    require(
        is_private or public,
        f"{repo_id} exists, and is public. To upload to it, add --hub_public (public=True).",
    )
    require(
        not (is_private and public),
        f"{repo_id} exists, and is private. Make it public in its settings on the hub, or leave "
        "out --hub_public (public=True).",
    )
    return repo_id


def _would_lose_edits(repo_id: str, folder: Path) -> bool:
    """Returns whether a card that we wrote would replace one that a person wrote on the hub."""
    if not model_card.is_ours((folder / model_card.FILE).read_bytes()):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        card = huggingface_hub.HfApi().hf_hub_download(repo_id, model_card.FILE, local_dir=scratch)
        return not model_card.is_ours(Path(card).read_bytes())


@contextlib.contextmanager
def _explaining(repo_id: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise UserError(f"{repo_id!r} is not a repository's name, such as you/my-model.") from error
    except Exception as error:  # The hub passes on the errors of its HTTP and Xet clients.
        reason = " ".join(str(getattr(error, "server_message", None) or error).split())
        raise UserError(f"The hub did not take the upload to {repo_id}: {reason}") from error
