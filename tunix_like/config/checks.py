"""Range checks for settings."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tunix_like.errors import require


def at_least(config: object, least: float, *names: str) -> None:
    """Each named field is None, or a finite number no less than `least`."""
    for name in names:
        value = getattr(config, name)
        require(
            value is None or least <= value < math.inf,
            f"{name} must be at least {least}, but is {value}.",
        )


def positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < math.inf, f"{name} must be above 0, but is {value}.")


def below(config: object, bound: float, name: str) -> None:
    value = getattr(config, name)
    require(0 <= value < bound, f"{name} must be in [0, {bound}), but is {value}.")


def share(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(0 <= value <= 1, f"{name} must be between 0 and 1, but is {value}.")


def one_of(config: object, name: str, choices: Sequence[str]) -> None:
    value = getattr(config, name)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def unread(config: Any, names: Collection[str], reason: str) -> None:
    """Refuses a value other than the default in any of the named fields, which nothing reads for that `reason`."""
    fields = [field for field in dataclasses.fields(config) if field.name in names]
    given = [field.name for field in fields if getattr(config, field.name) != _default(field)]
    require(not given, f"{' and '.join(given)} would have no effect {reason}.")


def _default(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def listed(values: Any) -> list[Any]:
    """A list, from several values or from one alone."""
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
