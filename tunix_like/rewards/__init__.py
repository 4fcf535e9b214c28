"""Reward managers and scorers. Importing this package registers them."""

from tunix_like.rewards import answers, external, manager, symbolic, text_metrics

__all__ = ["answers", "external", "manager", "symbolic", "text_metrics"]
