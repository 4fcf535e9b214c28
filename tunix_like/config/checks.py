"""Checks that the settings classes share. Each raises a `UserError` that names the setting."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tunix_like.errors import require

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def at_least(config: object, minimum: float, *names: str) -> None:
    """Requires each named field to be None, or a finite number no less than `minimum`."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(
                minimum <= value < math.inf, f"{name} must be at least {minimum}, but is {value}."
            )


def positive(config: object, *names: str) -> None:
    """Requires each named field to be None, or a finite number above 0."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            require(0 < value < math.inf, f"{name} must be above 0, but is {value}.")


def below(config: object, bound: float, name: str) -> None:
    """Requires the named field to be at least 0, and less than `bound`."""
    value = getattr(config, name)
    require(0 <= value < bound, f"{name} must be in [0, {bound}), but is {value}.")


def share(config: object, *names: str) -> None:
    """Requires each named field to be a fraction from 0 to 1, both included."""
    for name in names:
        value = getattr(config, name)
        require(0 <= value <= 1, f"{name} must be between 0 and 1, but is {value}.")


def one_of(config: object, name: str, choices: Sequence[str]) -> None:
    """Requires the named field to be one of `choices`."""
    value = getattr(config, name)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def unread(config: "DataclassInstance", names: Collection[str], reason: str) -> None:
    """Requires fields that this job will not read to have their default values.

    Args:
        config: A settings object.
        names: The fields that will not be read.
        reason: The end of the sentence "NAME would have no effect ...", such as "without a reward".
    """
    changed = [
        field.name
        for field in dataclasses.fields(config)
        if field.name in names and getattr(config, field.name) != default_of(field)
    ]
    require(not changed, f"{' and '.join(changed)} would have no effect {reason}.")


def default_of(field: dataclasses.Field[object]) -> object:
    """Returns a field's default value, which its factory may have to make."""
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def listed(values: object) -> list[Any]:
    """Returns a list, for an argument that takes one value or several. A string is one value."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [values]
