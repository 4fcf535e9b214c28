"""A learner's settings as plain values, and what becomes of a field that is changed later."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunix_like.errors import require

# Parts of a learner are built from these, and from all of `rollout_config`. A field that is in
# neither set acts from the next step on.
READ_BY_CONSTRUCTOR = frozenset(
    """
    output_dir checkpoint_dir optimizer optimizer_options trainable
    branch_from expert_balance max_length chat_template_kwargs
    num_generations max_staleness critic_learning_rate algo_variant advantage_estimator
    policy_loss_fn value_loss_fn loss_fn reward_manager reward_weights
    """.split()
)
READ_AS_TRAINING_BEGINS = frozenset(
    """
    max_steps num_epochs batch_size seed shuffle allow_changes keep_best patience best_metric
    progress profile wandb_project warmup_ratio keep_checkpoints push_to_hub hub_public
    """.split()
)
OPAQUE = ("optimizer", "trainable")


def as_json(value: object) -> str:
    """Returns a value as JSON. An object that JSON has no form for stands as its type's name."""

    def stand_in(unknown: object) -> object:
        return unknown.item() if isinstance(unknown, np.generic) else type(unknown).__name__

    return json.dumps(value, skipkeys=True, default=stand_in)


def fields_of(*configs: Any) -> dict[str, Any]:
    """Returns the fields of those configs that are not None, as JSON would hold them."""
    fields = {}
    for config in configs:
        fields.update(_fields(config))
    return json.loads(as_json(fields))


def _fields(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


class SettingsWatch:
    """Notices changes to a learner's configs, and refuses those that could no longer act."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self._configs = dict(configs)
        self._values = {name: _values(config) for name, config in configs.items()}
        self._is_training = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def follow(self, configs: Mapping[str, Any], apply_algo_config: Callable[[], None]) -> None:
        """Checks the fields that changed since the last call. A refused change stays refused."""
        for name, config in configs.items():
            require(
                config is self._configs[name],
                f"A learner's {name} can't be replaced. Change its fields.",
            )
            values = _values(config)
            changed = [field for field in values if values[field] != self._values[name][field]]
            if not changed:
                continue
            for field in changed:
                self._require_changeable(name, field)
            config.check()
            if name == "algo_config":
                apply_algo_config()
            self._values[name] = values

    def _require_changeable(self, config_name: str, field: str) -> None:
        require(
            config_name != "rollout_config" and field not in READ_BY_CONSTRUCTOR,
            f"{config_name}.{field} was changed after the learner was made, when it can no longer "
            "act. Make a new learner on the same model.",
        )
        require(
            not (self._is_training and field in READ_AS_TRAINING_BEGINS),
            f"{config_name}.{field} was changed during train(), which reads it as it begins. "
            "Return True from a callback to end the call, and call train() again.",
        )


def _values(config: Any) -> dict[str, object]:
    """Returns what tells whether each field has changed. JSON can't tell two optimizers apart."""
    values: dict[str, object] = {}
    for name, value in _fields(config).items():
        values[name] = (id(value), as_json(value)) if name in OPAQUE else as_json(value)
    return values
