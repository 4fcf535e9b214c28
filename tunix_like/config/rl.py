"""Settings of the RL algorithms. Each class's defaults are its paper's."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import require

Aggregation = Literal["sequence-mean-token-mean", "token-mean", "sequence-mean-token-sum-norm"]
Baseline = Literal["batch_mean", "none"]
CLIPPING = ("epsilon", "epsilon_high", "dual_clip")


@dataclass(slots=True, kw_only=True)
class AlgorithmConfig:
    """The settings of every RL algorithm. A config's class is the algorithm's identity.

    Subclass it with `@dataclass(slots=True, kw_only=True)` to add fields.

    Args:
        algo_variant: The progress bar shows this as the algorithm's name.
        advantage_estimator: This registered estimator turns rewards into advantages.
        policy_loss_fn: This registered loss is minimised.
        reward_manager: This registered manager calls the reward functions.
        reward_weights: Each reward function's score is multiplied by its weight in this list. The
            default is 1 for each.
        num_generations: Sample this many completions for each prompt.
        num_iterations: Make this many passes of updates over each batch of rollouts.
        num_mini_batches: Make this many updates in each pass. A prompt's completions stay
            together.
        beta: The KL penalty to the reference has this weight. At 0, no reference is built.
        epsilon: The probability ratio is clipped below at 1 - epsilon.
        epsilon_high: The ratio is clipped above at 1 + epsilon_high. The default is epsilon.
        dual_clip: Where the advantage is negative, the ratio is also capped at this.
        entropy_coef: A bonus for the policy's entropy has this weight.
        loss_agg_mode: Per-token losses are averaged in this way.
        importance_cap: The weight that corrects for the sampler differing from the trainer is
            capped at this. 0 turns the weight off.
        mask_truncated: Leave completions that hit the token limit out of the loss.
        max_staleness: A batch may be sampled by weights that are this many steps old. Above 0,
            `train` samples and scores coming batches while it updates.
    """

    algo_variant: str = "rl"
    advantage_estimator: str = "grpo"
    policy_loss_fn: str = "clipped"
    reward_manager: str = "sequence-level"
    reward_weights: list[float] | None = None
    num_generations: int = 8
    num_iterations: int = 1
    num_mini_batches: int = 1
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    dual_clip: float | None = None
    entropy_coef: float = 0.0
    loss_agg_mode: Aggregation = "sequence-mean-token-mean"
    importance_cap: float = 2.0
    mask_truncated: bool = False
    max_staleness: int = 0

    # Inherited fields that this algorithm does not read. They have no flag, and can't be changed.
    unused: ClassVar[tuple[str, ...]] = ()
    # If true, the KL penalty is subtracted from the rewards, and not added to the loss.
    kl_in_reward: ClassVar[bool] = False
    # If true, a prompt needs at least two completions.
    compares_samples: ClassVar[bool] = False
    # The public name of the learner that carries the algorithm out.
    learner: ClassVar[str] = "RLLearner"
    # The columns of the data that it reads, as `data.review` names such sets.
    data_format: ClassVar[str] = "rl"

    def __post_init__(self) -> None:
        self.check()

    @property
    def has_token_terms(self) -> bool:
        """Whether the loss has an entropy bonus or a KL penalty."""
        return bool(self.entropy_coef or (self.beta and not self.kl_in_reward))

    def check(self) -> None:
        """Refuses values out of range. Learners call it too, in case `__post_init__` does not."""
        checks.at_least(
            self, 1, "num_generations", "num_iterations", "num_mini_batches", "dual_clip"
        )
        checks.at_least(
            self,
            0,
            "beta",
            "epsilon",
            "epsilon_high",
            "importance_cap",
            "entropy_coef",
            "max_staleness",
        )
        checks.one_of(self, "loss_agg_mode", get_args(Aggregation))
        require(
            self.num_generations >= 2 or not self.compares_samples,
            f"{self.algo_variant} compares the completions of one prompt, "
            "so num_generations must be at least 2.",
        )
        for field in dataclasses.fields(self):
            unchanged = getattr(self, field.name) == field.default
            require(
                unchanged or field.name not in self.unused,
                f"{self.algo_variant} does not use {field.name}.",
            )


@dataclass(slots=True, kw_only=True)
class GRPOConfig(AlgorithmConfig):
    """Group Relative Policy Optimization (Shao et al. 2024, arXiv:2402.03300)."""

    algo_variant: str = "grpo"
    beta: float = 0.04
    learner: ClassVar[str] = "GRPOLearner"
    compares_samples: ClassVar[bool] = True


@dataclass(slots=True, kw_only=True)
class DAPOConfig(GRPOConfig):
    """Decoupled Clip and Dynamic Sampling Policy Optimization (Yu et al. 2025, arXiv:2503.14476).

    Args:
        overlong_buffer: The length penalty grows over this many tokens before the limit. The
            default is a fifth of the limit.
        overlong_penalty: A completion at the limit loses this much reward. 0 turns that off.
        max_sampling_rounds: Draw at most this many batches of prompts to fill one step with
            groups whose rewards differ.
    """

    algo_variant: str = "dapo"
    num_generations: int = 16
    beta: float = 0.0
    epsilon_high: float | None = 0.28
    loss_agg_mode: Aggregation = "token-mean"
    overlong_buffer: int | None = None
    overlong_penalty: float = 1.0
    max_sampling_rounds: int = 10
    learner: ClassVar[str] = "DAPOLearner"

    def check(self) -> None:
        GRPOConfig.check(self)
        checks.at_least(self, 1, "overlong_buffer", "max_sampling_rounds")
        checks.at_least(self, 0, "overlong_penalty")
        if not self.overlong_penalty:
            checks.unread(self, ["overlong_buffer"], "without an overlong_penalty")


@dataclass(slots=True, kw_only=True)
class DrGRPOConfig(GRPOConfig):
    """GRPO Done Right (Liu et al. 2025, arXiv:2503.20783).

    It divides neither by the group's standard deviation nor by a completion's length.
    """

    algo_variant: str = "drgrpo"
    advantage_estimator: str = "drgrpo"
    beta: float = 0.0
    loss_agg_mode: Aggregation = "sequence-mean-token-sum-norm"
    learner: ClassVar[str] = "DrGRPOLearner"


@dataclass(slots=True, kw_only=True)
class GSPOConfig(GRPOConfig):
    """Group Sequence Policy Optimization (Zheng et al. 2025, arXiv:2507.18071).

    It clips one probability ratio for each completion, and not one for each token.
    """

    algo_variant: str = "gspo"
    policy_loss_fn: str = "gspo"
    num_mini_batches: int = 4
    beta: float = 0.0
    epsilon: float = 3e-4
    epsilon_high: float | None = 4e-4
    learner: ClassVar[str] = "GSPOLearner"


@dataclass(slots=True, kw_only=True)
class GSPOTokenConfig(GSPOConfig):
    """GSPO with a gradient for each token, so that advantages may differ within a completion."""

    algo_variant: str = "gspo-token"
    policy_loss_fn: str = "gspo-token"


@dataclass(slots=True, kw_only=True)
class CISPOConfig(GRPOConfig):
    """Clipped IS-weight Policy Optimization (MiniMax 2025, arXiv:2506.13585).

    It caps each token's weight, and so never drops a token's gradient.
    """

    algo_variant: str = "cispo"
    policy_loss_fn: str = "cispo"
    beta: float = 0.0
    epsilon_high: float | None = 4.0
    loss_agg_mode: Aggregation = "token-mean"
    learner: ClassVar[str] = "CISPOLearner"
    unused: ClassVar[tuple[str, ...]] = ("epsilon", "dual_clip")


@dataclass(slots=True, kw_only=True)
class RLOOConfig(GRPOConfig):
    """REINFORCE Leave-One-Out (Ahmadian et al. 2024, arXiv:2402.14740)."""

    algo_variant: str = "rloo"
    advantage_estimator: str = "rloo"
    policy_loss_fn: str = "reinforce"
    num_generations: int = 4
    beta: float = 0.03
    learner: ClassVar[str] = "RLOOLearner"
    unused: ClassVar[tuple[str, ...]] = CLIPPING
    kl_in_reward: ClassVar[bool] = True


@dataclass(slots=True, kw_only=True)
class REINFORCEConfig(AlgorithmConfig):
    """REINFORCE (Williams 1992).

    Args:
        baseline: This is subtracted from each reward.
    """

    algo_variant: str = "reinforce"
    advantage_estimator: str = "reinforce"
    policy_loss_fn: str = "reinforce"
    num_generations: int = 1
    baseline: Baseline = "batch_mean"
    learner: ClassVar[str] = "REINFORCELearner"
    unused: ClassVar[tuple[str, ...]] = CLIPPING

    def check(self) -> None:
        AlgorithmConfig.check(self)
        checks.one_of(self, "baseline", get_args(Baseline))


@dataclass(slots=True, kw_only=True)
class PPOConfig(AlgorithmConfig):
    """Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347).

    The defaults are those that Ziegler et al. 2019 (arXiv:1909.08593) used for text.

    Args:
        gamma: Later rewards are discounted by this factor for each token.
        gae_lambda: At 0, advantages trust the critic. At 1, they follow the real rewards.
        whiten_advantages: Standardise the advantages over the batch.
        value_loss_fn: The critic minimises this registered loss.
        value_clip: The loss stops rewarding a value for moving further than this from its old one.
        critic_learning_rate: The critic learns at this rate. The default is the actor's.
        kl_target: If this is set, beta adapts so that the KL of a whole completion comes to it.
        kl_horizon: Beta adapts over about this many completions.
    """

    algo_variant: str = "ppo"
    advantage_estimator: str = "gae"
    num_generations: int = 1
    num_iterations: int = 4
    beta: float = 0.05
    loss_agg_mode: Aggregation = "token-mean"
    gamma: float = 1.0
    gae_lambda: float = 0.95
    whiten_advantages: bool = True
    value_loss_fn: str = "clipped"
    value_clip: float = 0.2
    critic_learning_rate: float | None = None
    kl_target: float | None = None
    kl_horizon: int = 10_000
    learner: ClassVar[str] = "PPOLearner"
    kl_in_reward: ClassVar[bool] = True

    def check(self) -> None:
        AlgorithmConfig.check(self)
        checks.share(self, "gamma", "gae_lambda")
        checks.positive(self, "value_clip", "critic_learning_rate", "kl_target", "kl_horizon")
        require(
            self.kl_target is None or self.beta, "kl_target needs a beta above 0 to start from."
        )
        if self.kl_target is None:
            checks.unread(self, ["kl_horizon"], "without a kl_target")


def ppo_setting(config: AlgorithmConfig, name: str) -> Any:
    """Returns a setting of the critic. A config that has no such field gets PPO's default."""
    return getattr(config, name) if hasattr(config, name) else getattr(PPOConfig(), name)


@dataclass(slots=True, kw_only=True)
class OnlinePreferenceConfig(AlgorithmConfig):
    """A preference loss on the best and the worst completion of each prompt.

    Guo et al. 2024, arXiv:2402.04792.

    Args:
        loss_fn: This registered preference loss is minimised. It gets each field by name.
        beta: The loss scales the margin between the two completions by this.
    """

    loss_fn: str = "dpo"
    num_generations: int = 2
    beta: float = 0.1
    learner: ClassVar[str] = "OnlineDPOLearner"
    compares_samples: ClassVar[bool] = True
    unused: ClassVar[tuple[str, ...]] = (
        *CLIPPING,
        "advantage_estimator",
        "policy_loss_fn",
        "entropy_coef",
        "loss_agg_mode",
        "importance_cap",
        "mask_truncated",
    )

    def check(self) -> None:
        AlgorithmConfig.check(self)
        checks.positive(self, "beta")


@dataclass(slots=True, kw_only=True)
class OnlineDPOConfig(OnlinePreferenceConfig):
    """Online DPO.

    Args:
        label_smoothing: Assume that the reward ranks this share of pairs wrongly.
    """

    algo_variant: str = "online-dpo"
    label_smoothing: float = 0.0

    def check(self) -> None:
        OnlinePreferenceConfig.check(self)
        checks.below(self, 0.5, "label_smoothing")


@dataclass(slots=True, kw_only=True)
class OnlineIPOConfig(OnlinePreferenceConfig):
    """Online IPO.

    Args:
        length_normalize: Divide each completion's log-ratio by its length.
    """

    algo_variant: str = "online-ipo"
    loss_fn: str = "ipo"
    length_normalize: bool = True


@dataclass(slots=True, kw_only=True)
class OnlineSimPOConfig(OnlinePreferenceConfig):
    """Online SimPO, which needs no reference.

    Args:
        gamma: The best completion should lead by this margin.
    """

    algo_variant: str = "online-simpo"
    loss_fn: str = "simpo"
    beta: float = 2.0
    gamma: float = 0.5
