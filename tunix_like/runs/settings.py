"""A learner's settings as plain values, and what becomes of a field that is changed after the learner was made."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunix_like.errors import require

# Parts of a learner are built from these, and from all of `rollout_config`. Any other field acts from the next step.
READ_BY_CONSTRUCTOR = {
    *("output_dir", "checkpoint_dir", "optimizer", "expert_balance"),
    *(
        "max_length",
        "chat_template_kwargs",
        "num_generations",
        "max_staleness",
        "critic_learning_rate",
    ),
    *("algo_variant", "advantage_estimator", "policy_loss_fn", "value_loss_fn", "loss_fn"),
    *("reward_manager", "reward_weights"),
}
READ_AS_TRAINING_BEGINS = {
    *("max_steps", "num_epochs", "batch_size", "seed", "shuffle", "allow_changes"),
    *("keep_best", "patience", "best_metric", "progress", "profile", "wandb_project"),
}


def as_json(value: Any) -> str:
    """An object that JSON has no form for stands as the name of its type."""
    return json.dumps(
        value,
        skipkeys=True,
        default=lambda x: x.item() if isinstance(x, np.generic) else type(x).__name__,
    )


def fields_of(*configs: Any) -> dict[str, Any]:
    """The fields of those configs that are not None, as JSON would hold them."""
    fields = {
        field.name: getattr(one, field.name)
        for one in configs
        if one
        for field in dataclasses.fields(one)
    }
    return json.loads(as_json(fields))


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
        """Checks the fields that have changed since the last call. A change that is refused is refused again."""
        for name, config in configs.items():
            require(
                config is self._configs[name],
                f"A learner's {name} can't be replaced. Change its fields.",
            )
            values = _values(config)
            if fields := [
                field for field, value in values.items() if value != self._values[name][field]
            ]:
                self._require_changeable(name, fields)
                config.check()
                if name == "algo_config":
                    apply_algo_config()
                self._values[name] = values

    def _require_changeable(self, config_name: str, fields: list[str]) -> None:
        for field in fields:
            require(
                config_name != "rollout_config" and field not in READ_BY_CONSTRUCTOR,
                f"{config_name}.{field} was changed after the learner was made, when it can no longer act. "
                "Make a new learner on the same model.",
            )
            require(
                not (self._is_training and field in READ_AS_TRAINING_BEGINS),
                f"{config_name}.{field} was changed during train(), which reads it as it begins. "
                "Return True from a callback to end the call, and call train() again.",
            )


def _values(config: Any) -> dict[str, Any]:
    """An optimizer is known by its identity, since JSON can't tell two of them apart."""
    fields = (
        {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        if config
        else {}
    )
    return {
        name: id(value) if name == "optimizer" else as_json(value) for name, value in fields.items()
    }
