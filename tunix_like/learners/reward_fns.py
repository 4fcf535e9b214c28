"""What a learner needs to know of its reward functions, besides their scores."""

from collections.abc import Sequence

from tunix_like.data.unused_columns import ANY_COLUMN
from tunix_like.rewards import functions
from tunix_like.rewards.functions import RewardFn
from tunix_like.runs.job import crc


def columns_read(reward_fns: Sequence[RewardFn]) -> list[str]:
    """Returns the columns that the functions ask for, with "*" if one may read any."""
    columns = []
    for fn in reward_fns:
        for name, parameter in functions.signature(fn).parameters.items():
            if name != "_":  # By custom, that one is not read.
                columns.append(ANY_COLUMN if parameter.kind is parameter.VAR_KEYWORD else name)
    return columns


def digest(reward_fns: Sequence[RewardFn]) -> int:
    """Returns a number that stands for the functions' names and options."""
    return crc([[functions.name_of(fn), functions.options_of(fn)] for fn in reward_fns])
