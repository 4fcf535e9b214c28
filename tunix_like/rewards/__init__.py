"""Reward managers and scorers. Importing this package registers them."""

from tunix_like.rewards import answers, manager

__all__ = ["answers", "manager"]
