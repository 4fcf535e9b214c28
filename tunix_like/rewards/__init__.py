"""Reward managers and scorers. Importing this package registers them."""

from tunix_like.rewards import answers, external, manager, text_metrics

__all__ = ["answers", "external", "manager", "text_metrics"]
