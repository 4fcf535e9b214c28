"""Finds the data files that a path, a folder or a glob stands for."""

import collections
import json
import posixpath
import re
from typing import NamedTuple

from tunix_like.data.readers import dataset_cards, splits, text_files
from tunix_like.data.readers.dataset_cards import FilesBySplit
from tunix_like.data.readers.formats import FORMATS, is_known_format, require_known_format
from tunix_like.data.readers.local_files import format_suffix, local_file, without_suffixes
from tunix_like.data.readers.storage import storage_of
from tunix_like.data.rows import listing
from tunix_like.errors import UserError, require

WILDCARD = re.compile(r"[*?[]")
# Hidden files, Spark's markers, macOS's forks and Excel's locks.
HIDDEN = re.compile(r"(^|/)(\.|_SUCCESS|_(common_)?metadata|_temporary/|_delta_log/|__|~\$)")
# Files that describe a data set, and hold none of its rows.
DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|requirements|(sha\d+|md5|check)sums?)"
    r"([-_.]\w+)*?(\.txt|\.rst|\.cff)?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|config|metadata|manifest|stats)\.json"
    r"|.*\.(md|py|ipynb|sh|ya?ml|png|jpe?g|svg|pdf|crc|lock)",
    re.IGNORECASE,
)
# A run's folder has both of these, and a glob that reaches into one finds one of its files.
RUN_MARKS = ("job.json", "settings.json")
RUN_FILES = (*RUN_MARKS, "metrics.jsonl")
MAX_DESCRIPTION_CHARACTERS = 2**22


class Selection(NamedTuple):
    """Files to read one after another.

    Attributes:
        files: Their locations.
        part: The sheet or the list that the user named, in a single file.
    """

    files: list[str]
    part: str | None = None


def find_files(source: str) -> Selection:
    """Returns the files of `PATH[@SPLIT]`, where the path is a file, a folder or a glob."""
    found = _find(source, None)
    location, at_sign, part = source.rpartition("@")
    if found is None and at_sign and location and "/" not in part:
        found = _find(location, part)
    if found is not None:
        return found
    if WILDCARD.search(source):
        raise UserError(f"No file matches {source}.")
    raise no_such_file(source)


def no_such_file(source: str) -> UserError:
    return UserError(f"There is no file {source}. (A hub data set is written hf:NAME.)")


def _find(location: str, part: str | None) -> Selection | None:
    """Returns None if there is nothing at the location."""
    storage = storage_of(location)
    location = storage.tidy(location)
    if storage.is_file(location):
        require_known_format(location)
        return Selection([location], part)

    if storage.is_folder(location):
        folder = location
        names = _files_of_folder(folder, part)
    elif wildcard := WILDCARD.search(location):
        pattern_start = location.rfind("/", 0, wildcard.start()) + 1
        folder = location[: pattern_start - 1] or "/" if pattern_start else ""
        matches = storage.matches(folder or ".", location[pattern_start:])
        matches = _outside_runs(folder, matches)
        if not matches:
            return None
        names = _files_of_split(location, _by_name(_data_files(location, matches)), part)
    else:
        return None
    return Selection([posixpath.join(folder, name) for name in names])


def _files_of_folder(folder: str, split: str | None) -> list[str]:
    """Returns the paths, within a folder, of the files of one split."""
    names = _outside_runs(folder, storage_of(folder).matches(folder, "**/*"))
    if "dataset_dict.json" in names:
        by_split: FilesBySplit = {
            name: [f"{name}/{file}" for file in _saved_files(f"{folder}/{name}")]
            for name in _listed(f"{folder}/dataset_dict.json", "splits")
        }
        return _files_of_split(folder, by_split, split)
    if "state.json" in names and "dataset_info.json" in names:
        return _files_of_split(folder, {None: _saved_files(folder)}, split)

    names = _data_files(folder, names)
    card = f"{folder}/README.md"
    if storage_of(card).is_file(card):
        described = dataset_cards.files_by_split(folder, _text_of(card), names)
        if described:
            by_split = _by_name(described[None]) if None in described else described
            return _files_of_split(folder, by_split, split, among=names)

    chosen = _files_of_split(folder, _by_name(names), split)
    if split != splits.ALL:
        _require_one_data_set(folder, chosen)
    _require_one_format_each(folder, chosen)
    return chosen


def _outside_runs(folder: str, names: list[str]) -> list[str]:
    """Leaves out the output folders of training runs, whose logs would pass for rows."""
    for log in [name for name in names if posixpath.basename(name) in RUN_FILES]:
        run = posixpath.dirname(log)
        marks = [posixpath.join(folder, run, name) for name in RUN_MARKS]
        if all(map(storage_of(folder).is_file, marks)):
            require(
                run,
                f"{folder or '.'} is a run's folder, whose logs would be read as data. "
                "Name the data files themselves.",
            )
            names = [name for name in names if not name.startswith(f"{run}/")]
    return names


def _saved_files(folder: str) -> list[str]:
    """Returns the shards that `save_to_disk` wrote, and not the caches that `map` puts beside."""
    return _listed(f"{folder}/state.json", "_data_files", "filename")


def _listed(location: str, key: str, field: str | None = None) -> list[str]:
    """Returns the names that a JSON file lists under `key`, or that `field` of each item there."""
    text = _text_of(location)
    try:
        return [str(item[field] if field else item) for item in json.loads(text)[key]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{location} is not as `save_to_disk` writes it ({error!r}).") from error


def _text_of(location: str) -> str:
    with local_file(location, location) as file:
        encoding = text_files.encoding_of(file)
        with file.path.open(encoding=encoding, errors="replace") as text:
            return text.read(MAX_DESCRIPTION_CHARACTERS)


def _data_files(source: str, names: list[str]) -> list[str]:
    """Returns the files that hold rows, in the order of their numbers: part-2 before part-10."""
    names = [
        name
        for name in sorted(names, key=_natural_order)
        if not HIDDEN.search(name) and not DESCRIPTION.fullmatch(posixpath.basename(name))
    ]
    known = [name for name in names if is_known_format(name)]
    # Beside files of rows, a text file is more likely to hold notes or the names of labels.
    data = [name for name in known if format_suffix(name) != ".txt"] or known
    require(data, f"{source} has no data file. Files that can be read: {FORMATS}.")
    left_out = sorted(set(names) - set(data))
    splits.note_left_out(source, "the data files", left_out)
    return data


def _natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", name)  # The numbers are at the odd places.
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _by_name(names: list[str]) -> FilesBySplit:
    """Groups files by the split that their paths name. None stands for those that name none."""
    by_split = collections.defaultdict(list)
    for name in names:
        split, _ = splits.split_of_file(name)
        by_split[split].append(name)
    return dict(by_split)


def _files_of_split(
    source: str,
    by_split: FilesBySplit,
    wanted: str | None,
    among: list[str] | None = None,
) -> list[str]:
    """Returns the files of the wanted split, by default the training split.

    It tells the user which other files, of `among` or else of all the splits, are left out.
    """
    every_file = list(dict.fromkeys(name for names in by_split.values() for name in names))
    named = [split for split in by_split if split is not None]
    matching = [split for split in named if splits.is_same_split(split, wanted or splits.TRAIN)]
    if wanted is None and set(by_split) == {splits.TRAIN, None}:
        raise UserError(
            f"{source} has files named for training, and also {listing(by_split[None])}. "
            f"To read those too, give '{source}@{splits.ALL}'. "
            f"To leave them out, give '{source}@{splits.TRAIN}'."
        )
    if matching:
        chosen = [name for split in matching for name in by_split[split]]
    elif wanted == splits.ALL or (wanted is None and _names_its_only_split(source, by_split)):
        chosen = every_file
    elif None in by_split and splits.is_same_split(wanted or splits.TRAIN, splits.TRAIN):
        chosen = by_split[None]  # These are "data.csv" beside "test.csv".
    elif named:
        raise UserError(
            f"{source} has no split {wanted or splits.TRAIN!r}. It has: {listing(named)}. "
            f"Name one, as in '{source}@{named[0]}'."
        )
    else:
        raise UserError(f"{source} has no splits. Leave out @{wanted}.")

    if wanted is None:
        left_out = sorted(set(among or every_file) - set(chosen))
        splits.note_left_out(source, "the training split", left_out)
    return chosen


def _names_its_only_split(source: str, by_split: FilesBySplit) -> bool:
    """Returns whether the user asked for held-out files by name, as in "data/test-*.parquet"."""
    split, *others = by_split
    if others or split is None:
        return False
    last_parts = source.split("/")[-2:] if WILDCARD.search(source) else source.split("/")[-1:]
    named = {splits.split_named_by(part) for part in last_parts} - {None}
    return splits.split_named_by(split) in named


def _require_one_data_set(folder: str, names: list[str]) -> None:
    """Refuses a folder whose subfolders each have splits, as a repository's configurations do."""
    subfolders = sorted({splits.split_of_file(name)[1] or "." for name in names})
    if len(subfolders) > 1:
        raise UserError(
            f"{folder} holds several data sets: {listing(subfolders)}. Give one, as in "
            f"{folder}/{subfolders[-1]}, or read the same split of each with '{folder}/**/*'."
        )


def _require_one_format_each(folder: str, names: list[str]) -> None:
    """Refuses files such as a.jsonl and a.jsonl.gz, whose rows would be trained on twice."""
    by_stem: dict[str, str] = {}
    for name in names:
        stem = without_suffixes(name)
        first = by_stem.setdefault(stem, name)
        if first != name:
            suffixes = name.removeprefix(stem)
            raise UserError(
                f"{folder} has both {first} and {name}, which seem to be the same rows. "
                f"Choose one kind with a glob, as in '{folder}/**/*{suffixes}'."
            )
