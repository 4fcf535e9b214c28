"""Refuses the settings that a built-in policy loss or advantage estimator does not read."""

from collections.abc import Callable

from tunix_like.config.checks import unread
from tunix_like.config.rl import CLIPPING, AlgorithmConfig, PPOConfig
from tunix_like.objectives import policy
from tunix_like.registry import is_built_in

ESTIMATOR_THAT_READS = {"baseline": "reinforce", "whiten_advantages": "gae"}


def refuse_unread_settings(
    config: AlgorithmConfig,
    policy_loss: Callable[..., object] | None,
    estimator: Callable[..., object] | None,
) -> None:
    """A stage that the user has replaced is None. The user's code may read any field."""
    on_the_loss = f"on the policy loss {config.policy_loss_fn!r}"
    if policy_loss is policy.cispo:
        # Without an epsilon_high, epsilon takes its place.
        names = ["dual_clip"] if config.epsilon_high is None else ["epsilon", "dual_clip"]
        unread(config, names, on_the_loss)
    if policy_loss is policy.reinforce:
        unread(config, CLIPPING, on_the_loss)
        if not config.has_token_terms and not isinstance(config, PPOConfig):
            unread(config, ["loss_agg_mode"], f"{on_the_loss}, which sums each completion's tokens")
    if estimator and is_built_in(estimator):
        chosen = config.advantage_estimator
        names = [name for name, reader in ESTIMATOR_THAT_READS.items() if reader != chosen]
        unread(config, names, f"on the advantage estimator {chosen!r}")
