"""Refuses the settings that a built-in policy loss or advantage estimator does not read."""

from collections.abc import Callable
from typing import Any

from tunix_like.config.checks import unread
from tunix_like.config.rl import CLIPPING, AlgorithmConfig, PPOConfig
from tunix_like.objectives import policy
from tunix_like.rewards.user_code import is_built_in

ESTIMATOR_THAT_READS = {"baseline": "reinforce", "whiten_advantages": "gae"}


def refuse_unread_settings(
    config: AlgorithmConfig,
    policy_loss: Callable[..., Any] | None,
    estimator: Callable[..., Any] | None,
) -> None:
    """A stage that the user has replaced is None. Like the user's own functions, it may read any field."""
    on_the_loss = f"on the policy loss {config.policy_loss_fn!r}"
    if policy_loss is policy.cispo:
        unread(
            config,
            ["dual_clip"] if config.epsilon_high is None else ["epsilon", "dual_clip"],
            on_the_loss,
        )
    if policy_loss is policy.reinforce:
        unread(config, CLIPPING, on_the_loss)
        if not config.has_token_terms and not isinstance(config, PPOConfig):
            unread(config, ["loss_agg_mode"], f"{on_the_loss}, which sums each completion's tokens")
    if estimator and is_built_in(estimator):
        others = [
            name
            for name, reader in ESTIMATOR_THAT_READS.items()
            if reader != config.advantage_estimator
        ]
        unread(config, others, f"on the advantage estimator {config.advantage_estimator!r}")
