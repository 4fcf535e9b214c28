"""Applies a registered preference loss to rows of per-token log-probs."""

import dataclasses
import inspect
from typing import Any

from jaxtyping import Array, Float, Int

from tunix_like import registry
from tunix_like.config import checks
from tunix_like.errors import require
from tunix_like.objectives import reduce


class PairLoss:
    """The loss that `config.loss_fn` names, with the config's fields as its keyword arguments."""

    def __init__(self, config: Any) -> None:
        self.function, self._name = registry.preference_losses[config.loss_fn], config.loss_fn
        self._settings = {
            field.name: getattr(config, field.name) for field in dataclasses.fields(config)
        }
        names = inspect.signature(self.function).parameters
        self.needs_reference = "ref_chosen" in names or "ref_rejected" in names
        # The user's own loss may read any of the others from its keyword arguments.
        is_built_in = registry.is_built_in(self.function)
        optional = (
            {"label_smoothing", "length_normalize", "gamma"} if is_built_in else {"label_smoothing"}
        )
        checks.unread(config, optional - names.keys(), f"on the preference loss {self._name!r}")

    def __call__(
        self,
        log_probs: reduce.Tokens,
        mask: reduce.Mask,
        ref_totals: Float[Array, " b"] | None,
        pairs: Int[Array, "p 2"],
    ) -> tuple[Array, dict[str, Any]]:
        """`pairs` holds the rows of each chosen and rejected answer. The loss has a value a pair, or is a scalar."""
        arguments: dict[str, Array] = {}
        for name, rows in zip(("chosen", "rejected"), pairs.T, strict=True):
            arguments |= {
                name: reduce.row_sums(log_probs, mask)[rows],
                f"{name}_lengths": mask.sum(1)[rows],
            }
            if ref_totals is not None:
                arguments[f"ref_{name}"] = ref_totals[rows]
        result = self.function(**arguments, **self._settings)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        require(
            getattr(loss, "shape", None) in ((), (len(pairs),)),
            f"The preference loss {self._name!r} must give a scalar or a value for each of {len(pairs)} pairs, "
            f"not {getattr(loss, 'shape', type(loss).__name__)}.",
        )
        return loss, {
            "log_probs/chosen": arguments["chosen"],
            "log_probs/rejected": arguments["rejected"],
            **metrics,
        }
