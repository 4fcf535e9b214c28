"""Reads which files belong to which split from the README of a Hugging Face data set."""

import re
from typing import Any

from tunix_like.config.checks import listed
from tunix_like.data.rows import listing
from tunix_like.errors import UserError

FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)

FilesBySplit = dict[str | None, list[str]]


def files_by_split(folder: str, readme: str, names: list[str]) -> FilesBySplit:
    """Returns the files of the default configuration, or {} if the README describes none.

    Args:
        folder: The repository, for messages.
        readme: The text of its README.md.
        names: The data files that are in the folder, which may be only some of the repository's.
    """
    import yaml

    front_matter = FRONT_MATTER.match(readme)
    try:
        card = yaml.safe_load(front_matter[1]) if front_matter else None
        configs = card.get("configs") or [] if isinstance(card, dict) else []
        # Older cards list only the configurations' names.
        described = [config for config in configs if isinstance(config, dict)]
        found = [(config, _files_of_config(config, names)) for config in described]
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{folder}/README.md: Its `configs` can't be read. "
            f"To go by the files' names alone, give '{folder}/**/*'."
        ) from error

    present = [(config, files) for config, files in found if files]
    for config, files in present:
        if len(present) == 1 or config.get("default") or config.get("config_name") == "default":
            return files
    if present:
        config_names = [config.get("config_name") for config, _ in present]
        first_files = next(iter(present[0][1].values()))
        raise UserError(
            f"{folder} holds several data sets: {listing(config_names)}. Give the files of one, "
            f"such as {folder}/{first_files[0]}, by their name, their folder or a glob."
        )
    return {}


def _files_of_config(config: dict[str, Any], names: list[str]) -> FilesBySplit:
    """Returns a configuration's files. Those for which it names no split are under None."""
    from fsspec.utils import glob_translate

    prefix = f"{config['data_dir']}/" if config.get("data_dir") else ""
    found: FilesBySplit = {}
    for entry in listed(config.get("data_files") or "**"):
        split, patterns = (
            (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else (None, entry)
        )
        for pattern in listed(patterns):
            if not isinstance(pattern, str):
                raise TypeError("A path must be a string.")
            # The hub lets "**" stand within a name, as in "data/**.json".
            pattern = re.sub(r"\*\*(?=[^/])", "**/*", prefix + pattern.removeprefix("./"))
            pattern = re.sub(r"(?<=[^/])\*\*", "*", pattern)
            matches = list(filter(re.compile(glob_translate(pattern)).match, names))
            if matches:
                found[split] = list(dict.fromkeys([*found.get(split, []), *matches]))
    return found
