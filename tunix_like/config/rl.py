"""Settings of the RL algorithms."""

from dataclasses import dataclass
from typing import Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import require

Aggregation = Literal["sequence-mean-token-mean", "token-mean", "sequence-mean-token-sum-norm"]


@dataclass(slots=True, kw_only=True)
class AlgorithmConfig:
    """What every RL algorithm sets. Subclass it with `@dataclass(slots=True, kw_only=True)` to add fields.

    Args:
        algo_variant: The algorithm's name, shown in the progress bar.
        advantage_estimator: A registered advantage estimator.
        policy_loss_fn: A registered policy loss.
        reward_manager: A registered reward manager.
        reward_weights: One weight a reward function. The default is 1 each.
        num_generations: Completions sampled for each prompt.
        num_iterations: Passes of updates over each batch of rollouts.
        beta: Weight of the KL penalty to the reference. At 0 no reference is built.
        epsilon: The probability ratio is clipped below at 1 - epsilon.
        epsilon_high: The ratio is clipped above at 1 + epsilon_high. The default is epsilon.
        loss_agg_mode: How per-token losses are averaged.
        importance_cap: Cap on the weight that corrects for the sampler differing from the trainer. 0 is no weight.
        mask_truncated: Whether completions that hit the token limit are left out of the loss.
    """

    algo_variant: str = "rl"
    advantage_estimator: str = "grpo"
    policy_loss_fn: str = "clipped"
    reward_manager: str = "sequence-level"
    reward_weights: list[float] | None = None
    num_generations: int = 8
    num_iterations: int = 1
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    loss_agg_mode: Aggregation = "sequence-mean-token-mean"
    importance_cap: float = 2.0
    mask_truncated: bool = False

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuses values out of range. Learners call it too, since a subclass may replace `__post_init__`."""
        checks.at_least(self, 1, "num_generations", "num_iterations")
        checks.at_least(self, 0, "beta", "epsilon", "epsilon_high", "importance_cap")
        checks.one_of(self, "loss_agg_mode", get_args(Aggregation))


@dataclass(slots=True, kw_only=True)
class GRPOConfig(AlgorithmConfig):
    """Group Relative Policy Optimization (Shao et al. 2024, arXiv:2402.03300)."""

    algo_variant: str = "grpo"
    beta: float = 0.04

    def check(self) -> None:
        AlgorithmConfig.check(self)
        require(
            self.num_generations >= 2,
            f"{self.algo_variant} compares the completions of one prompt, so num_generations must be at least 2.",
        )
