"""Reward managers and scorers. Importing this package registers them."""

from tunix_like.rewards import answers, manager, symbolic, text_metrics
from tunix_like.rewards import neural as external

__all__ = ["answers", "external", "manager", "symbolic", "text_metrics"]
