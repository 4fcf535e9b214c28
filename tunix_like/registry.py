"""Names to functions. Each registry is the only list of its names."""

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
        """A decorator. Your own names may be registered again, as happens when a notebook cell is rerun."""

        def add(entry: Entry) -> Entry:
            if name in self and (is_built_in(self[name]) or is_built_in(entry)):
                raise UserError(
                    f"The {self.kind} {name!r} is built in. Register yours under another name."
                )
            self[name] = entry
            return entry

        return add


def is_built_in(entry: Any) -> bool:
    return getattr(entry, "__module__", "").startswith("tunix_like.")


advantage_estimators = Registry("advantage estimator")
policy_losses = Registry("policy loss")
value_losses = Registry("value loss")
preference_losses = Registry("preference loss")
reward_managers = Registry("reward manager")
scorers = Registry("reward")
tool_formats = Registry("tool format")
families = Registry("model type")

register_advantage_estimator = advantage_estimators.register
register_policy_loss_fn = policy_losses.register
register_value_loss_fn = value_losses.register
register_preference_loss_fn = preference_losses.register
register_reward_manager = reward_managers.register
register_scorer = scorers.register
register_tool_format = tool_formats.register
register_family = families.register
