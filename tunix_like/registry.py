"""The registries, which map the names in configs to functions and classes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tunix_like.errors import UserError

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry(dict[str, Any]):
    """The entries of one kind. Looking up an unknown name lists the known ones."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        raise UserError(f"Unknown {self.kind} {name!r}. Known: {', '.join(sorted(self))}.")

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Returns a decorator. Your own names may be registered again, as a notebook cell does."""

        def add(entry: Entry) -> Entry:
            if name in self and (_is_ours(self[name]) or _is_ours(entry)):
                raise UserError(
                    f"The {self.kind} {name!r} is built in. Register yours under another name."
                )
            self[name] = entry
            return entry

        return add


def is_built_in(value: object) -> bool:
    """Returns whether this package defines the function, the class, or the class of the object."""
    if isinstance(value, functools.partial):
        return is_built_in(value.func)
    if inspect.isroutine(value):
        # Its `__module__` won't do, since `functools.wraps` copies that from another function.
        module = getattr(value, "__globals__", {}).get("__name__", "")
    elif inspect.isclass(value):
        module = value.__module__
    else:
        module = type(value).__module__
    return module.startswith("tunix_like.")


def _is_ours(entry: object) -> bool:
    """A partial of a built-in function is the user's own entry."""
    return is_built_in(entry) and not isinstance(entry, functools.partial)


advantage_estimators = Registry("advantage estimator")
policy_losses = Registry("policy loss")
value_losses = Registry("value loss")
sft_losses = Registry("SFT loss")
preference_losses = Registry("preference loss")
reward_managers = Registry("reward manager")
scorers = Registry("reward")
tool_formats = Registry("tool format")
families = Registry("model type")

register_advantage_estimator = advantage_estimators.register
register_policy_loss_fn = policy_losses.register
register_value_loss_fn = value_losses.register
register_sft_loss_fn = sft_losses.register
register_preference_loss_fn = preference_losses.register
register_reward_manager = reward_managers.register
register_scorer = scorers.register
register_tool_format = tool_formats.register
register_family = families.register
