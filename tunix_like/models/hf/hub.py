"""Downloads a model's files from the Hugging Face hub, and explains the ways that can fail."""

from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import errors as hub_errors

from tunix_like.errors import UserError
from tunix_like.log_filters import without_message

# Of a repository's subfolders, only the one with further chat templates is read.
IGNORED_FILES = ["*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt"]
TIMEOUT_SECONDS = 15


class _DelayedProgressBar(huggingface_hub.utils.tqdm):
    """A progress bar that appears after two seconds, and so stays hidden for cached files."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["delay"] = 2
        super().__init__(*args, **kwargs)


# The hub would remind the user that a token raises their rate limit.
@without_message("huggingface_hub.utils._http", "unauthenticated requests")
def download(repo_id: str, patterns: list[str]) -> Path:
    """Returns the cached folder of a repository, after fetching the files that match `patterns`.

    If the hub can't be reached, the files that are already cached are used.
    """
    connection_error = _connection_error(repo_id)
    try:
        folder = huggingface_hub.snapshot_download(
            repo_id,
            allow_patterns=patterns,
            ignore_patterns=IGNORED_FILES,
            tqdm_class=_DelayedProgressBar,
            local_files_only=connection_error is not None,
        )
        return Path(folder)
    except hub_errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)  # whatever reads a missing file will name it
    except hub_errors.HFValidationError as error:
        raise UserError(
            f"There is no model folder {repo_id!r}, and it is not a hub id either."
        ) from error
    except hub_errors.GatedRepoError as error:
        raise UserError(
            f"{repo_id} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{repo_id!r} is neither a folder nor a model on the hub. "
            "For a private one, run `hf auth login`."
        ) from error
    except Exception as error:
        # After its own retries, the hub passes on the errors of its HTTP and Xet clients.
        first_line = str(connection_error or error).strip().partition("\n")[0]
        reason = first_line or type(error).__name__
        raise UserError(
            f"{repo_id!r} is not a folder, and could not be downloaded: {reason}"
        ) from error


def _connection_error(repo_id: str) -> Exception | None:
    """Returns the error that keeps the hub from answering in time, or None if it answers.

    A download first asks about the repository with no time limit, even if every file is cached.
    """
    try:
        huggingface_hub.model_info(repo_id, timeout=TIMEOUT_SECONDS)
    except hub_errors.HfHubHTTPError:  # this is an answer, which the download will get too
        return None
    except Exception as error:
        return error
    return None
