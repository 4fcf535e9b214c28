"""Advantages and losses: arrays in, arrays out, never a model. Importing this package registers them."""

from tunix_like.objectives import advantages, policy, preference

__all__ = ["advantages", "policy", "preference"]
