"""Losses for supervised fine-tuning. Each returns a value for each token."""

from tunix_like.objectives.reduce import PerToken
from tunix_like.registry import register_sft_loss_fn


@register_sft_loss_fn("cross_entropy")
def cross_entropy(log_probs: PerToken, **_: object) -> PerToken:
    """Returns -log p."""
    return -log_probs
