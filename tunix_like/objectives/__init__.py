"""Advantages and losses, as functions of arrays. Importing this package registers them."""

from tunix_like.objectives import advantages, policy, preference, sft

__all__ = ["advantages", "policy", "preference", "sft"]
