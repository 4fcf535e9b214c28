"""Picks the split to read where training and held-out rows are kept side by side."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from tunix_like.data.readers.local_files import without_suffixes
from tunix_like.data.rows import listing
from tunix_like.errors import UserError, printable

TRAIN = "train"
ALL = "all"
# The words by which the name of a file, a folder or a sheet tells its split.
SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training", "trainset"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev", "devset", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "devtest"], "test"),
    **dict.fromkeys(["tests", "evals", "holdout", "heldout"], "test"),
}
WORD = re.compile(r"(?i:held[-_ ]?out|hold[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# How the Hugging Face hub names a shard, as in "train_sft-00000-of-00003-a3ecf92756993583".
HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}(-[0-9a-f]+)?")


def split_named_by(name: str) -> str | None:
    """Returns the split that a word in `name` stands for. A held-out split goes before "train"."""
    words = [re.sub(r"[-_ ]", "", word).lower() for word in WORD.findall(name)]
    named = [SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD]
    held_out = [split for split in named if split != TRAIN]
    return next(iter(held_out or named), None)


def split_of_file(path: str) -> tuple[str | None, str]:
    """Returns the split that a path names, and the folder above the part of it that does so."""
    parts = PurePosixPath(without_suffixes(path)).parts
    for depth in reversed(range(len(parts))):
        split = split_named_by(parts[depth])
        if split:
            shard = HUB_SHARD.fullmatch(parts[depth])
            # "train_sft" and "train_gen" are two splits.
            is_own_split = shard and shard[1].lower().startswith(f"{split}_")
            return shard[1] if shard and is_own_split else split, "/".join(parts[:depth])
    return None, ""


def is_same_split(first: str, second: str) -> bool:
    """Returns whether two names are the same or synonyms, such as "dev" and "validation"."""
    first, second = first.lower(), second.lower()
    return SPLIT_OF_WORD.get(first, first) == SPLIT_OF_WORD.get(second, second)


def choose_parts(
    source: str, names: Sequence[str], wanted: str | None, kind: str, usual: Collection[str] = ()
) -> list[str]:
    """Returns the sheets of a workbook, or the lists of a JSON object, that are to be read.

    Args:
        source: The file, for messages.
        names: The names of all its parts.
        wanted: What the user wrote after "@".
        kind: What such a part is called.
        usual: The names that may hold the rows, if none is named for training.
    """
    if wanted is not None:
        chosen = [name for name in names if name == wanted]
        chosen = chosen or [name for name in names if is_same_split(name, wanted)]
        if not chosen and wanted != ALL:
            raise UserError(f"{source} has no {kind} {wanted!r}. It has: {listing(names)}.")
        return chosen or list(names)
    if len(names) == 1:
        return list(names)

    chosen = [name for name in names if split_named_by(name) == TRAIN]
    chosen = chosen or [name for name in names if name in usual and not split_named_by(name)]
    if len(chosen) != 1:
        raise UserError(
            f"{source} has several {kind}s: {listing(names)}. "
            f"Name one, as in '{source}@{names[0]}', or read them all with @{ALL}."
        )
    note_left_out(source, f"the {kind} {chosen[0]}", [name for name in names if name not in chosen])
    return chosen


def note_left_out(source: str, read: str, left_out: Collection[str]) -> None:
    """Tells the user which part of a source is read, so that no rows go missing unnoticed."""
    if left_out:
        line = f"{source}: Reading {read}, and leaving out {listing(left_out)}."
        logging.getLogger("tunix_like").warning(printable(line))
