"""Settings of the methods that learn from data as it is given."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import require

Divergence = Literal["forward_kl", "reverse_kl", "jsd"]


@dataclass(slots=True, kw_only=True)
class SFTConfig:
    """How rows become tokens.

    Args:
        max_length: A longer row is dropped and counted; plain text is cut into pieces. The default is the context.
        chat_template_kwargs: Variables for the chat template, such as {"enable_thinking": false}.
    """

    max_length: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuses values out of range. Learners call it too, since a subclass may replace `__post_init__`."""
        checks.at_least(self, 2, "max_length")


@dataclass(slots=True, kw_only=True)
class PreferenceConfig(SFTConfig):
    """A loss on pairs. The loss gets each field as a keyword argument.

    Args:
        loss_fn: A registered preference loss.
        beta: The loss's strength.
    """

    loss_fn: str = "dpo"
    beta: float = 0.1

    def check(self) -> None:
        SFTConfig.check(self)
        checks.positive(self, "beta")


@dataclass(slots=True, kw_only=True)
class DPOConfig(PreferenceConfig):
    """Direct Preference Optimization (Rafailov et al. 2023, arXiv:2305.18290).

    Args:
        label_smoothing: The assumed share of pairs whose label is wrong.
    """

    label_smoothing: float = 0.0

    def check(self) -> None:
        PreferenceConfig.check(self)
        checks.below(self, 0.5, "label_smoothing")


@dataclass(slots=True, kw_only=True)
class IPOConfig(PreferenceConfig):
    """Identity Preference Optimization (Azar et al. 2023, arXiv:2310.12036).

    Args:
        length_normalize: Whether each answer's log-ratio is divided by its length.
    """

    loss_fn: str = "ipo"
    length_normalize: bool = True


@dataclass(slots=True, kw_only=True)
class SimPOConfig(PreferenceConfig):
    """Simple Preference Optimization (Meng et al. 2024, arXiv:2405.14734). It needs no reference.

    Args:
        gamma: The margin by which the chosen answer should lead.
    """

    loss_fn: str = "simpo"
    beta: float = 2.0
    gamma: float = 0.5


@dataclass(slots=True, kw_only=True)
class ORPOConfig(PreferenceConfig):
    """Odds Ratio Preference Optimization (Hong et al. 2024, arXiv:2403.07691). It needs no reference."""

    loss_fn: str = "orpo"


@dataclass(slots=True, kw_only=True)
class KTOConfig(SFTConfig):
    """Kahneman-Tversky Optimization (Ethayarajh et al. 2024, arXiv:2402.01306).

    Args:
        beta: The loss's strength.
        desirable_weight: Of the rows whose label is true.
        undesirable_weight: Of the rows whose label is false.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def check(self) -> None:
        SFTConfig.check(self)
        checks.positive(self, "beta", "desirable_weight", "undesirable_weight")


@dataclass(slots=True, kw_only=True)
class RewardConfig(SFTConfig):
    """A Bradley-Terry reward model. A `margin` column, if there is one, is the lead that each pair should have.

    Args:
        center_coef: Weight of a penalty that keeps scores around zero.
    """

    center_coef: float = 0.0

    def check(self) -> None:
        SFTConfig.check(self)
        checks.at_least(self, 0, "center_coef")


@dataclass(slots=True, kw_only=True)
class DistillConfig(SFTConfig):
    """Distillation (Hinton et al. 2015, arXiv:1503.02531; Agarwal et al. 2023, arXiv:2306.13649).

    Args:
        divergence: Between the teacher's and the student's distribution of each token.
        jsd_beta: The teacher's share of the mixture, for "jsd".
        distill_temperature: Softens both distributions. The divergence is multiplied by its square.
        alpha: The divergence's share of the loss. The rest is the loss on the given tokens.
        on_policy_share: The share of rows whose answer the student samples itself. Those have no label loss.
    """

    divergence: Divergence = "forward_kl"
    jsd_beta: float = 0.5
    distill_temperature: float = 1.0
    alpha: float = 1.0
    on_policy_share: float = 0.0

    def check(self) -> None:
        SFTConfig.check(self)
        checks.one_of(self, "divergence", get_args(Divergence))
        checks.positive(self, "distill_temperature")
        checks.share(self, "alpha", "on_policy_share")
        require(
            0 < self.jsd_beta < 1,
            f"jsd_beta must be strictly between 0 and 1, but is {self.jsd_beta}.",
        )
        if self.divergence != "jsd":
            checks.unread(self, ["jsd_beta"], f"on the divergence {self.divergence}")
        if self.on_policy_share == 1:
            checks.unread(self, ["alpha"], "at on_policy_share=1, where no row has given tokens")
        elif self.alpha == 0 and self.on_policy_share == 0:
            checks.unread(self, ["divergence", "distill_temperature"], "at alpha=0")
