"""Applies a registered preference loss to per-token log-probs."""

import dataclasses
import inspect

from tunix_like import registry
from tunix_like.config import checks
from tunix_like.config.rl import OnlinePreferenceConfig
from tunix_like.config.supervised import PreferenceConfig
from tunix_like.errors import require
from tunix_like.objectives.preference import Result
from tunix_like.objectives.reduce import Mask, PerToken, sequence_sums


class PairLoss:
    """The preference loss that `config.loss_fn` names, with the config's fields as its arguments.

    Attributes:
        needs_reference: It is true if the loss names `ref_chosen` or `ref_rejected`.
    """

    def __init__(self, config: PreferenceConfig | OnlinePreferenceConfig) -> None:
        self.function = registry.preference_losses[config.loss_fn]
        self._name = config.loss_fn
        self._settings = {
            field.name: getattr(config, field.name) for field in dataclasses.fields(config)
        }
        parameters = inspect.signature(self.function).parameters
        self.needs_reference = "ref_chosen" in parameters or "ref_rejected" in parameters

        must_be_read = {"label_smoothing"}
        if registry.is_built_in(self.function):  # A user's loss may read these from its **kwargs.
            must_be_read |= {"length_normalize", "gamma"}
        unread = must_be_read - parameters.keys()
        checks.unread(config, unread, f"on the preference loss {self._name!r}")

    def __call__(self, log_probs: PerToken, mask: Mask, ref_log_probs: PerToken | None) -> Result:
        """Returns a value for each pair, or a scalar, and metrics.

        Each pair's chosen answer is followed by its rejected one. The reference's log-probs may
        have been summed already, to shape `[B, 1]`.
        """
        totals = sequence_sums(log_probs, mask)
        lengths = mask.sum(1)
        arguments = {}
        for name, side in {"chosen": slice(0, None, 2), "rejected": slice(1, None, 2)}.items():
            arguments[name] = totals[side]
            arguments[f"{name}_lengths"] = lengths[side]
            if ref_log_probs is not None:
                arguments[f"ref_{name}"] = ref_log_probs.sum(1)[side]

        result = self.function(**arguments, **self._settings)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        pair_count = len(totals) // 2
        require(
            getattr(loss, "shape", None) in ((), (pair_count,)),
            f"The preference loss {self._name!r} must give a scalar or a value for each of "
            f"{pair_count} pairs, not {getattr(loss, 'shape', type(loss).__name__)}.",
        )
        log_prob_metrics = {f"log_probs/{name}": arguments[name] for name in ("chosen", "rejected")}
        return loss, log_prob_metrics | dict(metrics)
