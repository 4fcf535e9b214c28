"""The weights of a model that an update replaces."""

from collections.abc import Collection

from tunix_like.devices import arrays
from tunix_like.models import donation
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.variables import group_by_layer
from tunix_like.training.optimizer import GroupedWeights, float32_copy


class TrainedWeights:
    """The named variables, by layer. Finding them takes milliseconds, so an update does it once."""

    def __init__(self, model: LanguageModel, names: Collection[str]) -> None:
        variables = model.variables()
        trained = group_by_layer({name: variables[name] for name in names})
        # A frozen layer has an empty group, as checkpoints expect.
        self._groups = {group: trained.get(group, {}) for group in group_by_layer(variables)}

    def values(self) -> GroupedWeights:
        return {
            group: {name: variable.get_value() for name, variable in variables.items()}
            for group, variables in self._groups.items()
        }

    def set(self, weights: GroupedWeights) -> None:
        """Gives the variables of some layers arrays that a later update may donate."""
        donation.allow(weights)
        for group, values in weights.items():
            for name, value in values.items():
                self._groups[group][name].set_value(value)

    def take(self) -> None:
        """Replaces each array that an update may not donate with a float32 copy."""
        groups = self.values()
        while groups:  # Each layer's old arrays are freed before the next one's copies are made.
            group, weights = groups.popitem()
            if not donation.is_allowed(weights):
                self.set({group: float32_copy(weights, arrays.shardings_of(weights))})
