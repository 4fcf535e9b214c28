"""Settings of the methods that learn from data as it is given."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import require

Divergence = Literal["forward_kl", "reverse_kl", "jsd"]


@dataclass(slots=True, kw_only=True)
class SupervisedConfig:
    """How rows become tokens. A subclass of it is a supervised algorithm's identity.

    Args:
        max_length: A row with more tokens is dropped and counted, and plain text is cut into
            pieces of this length. The default is the model's context.
        chat_template_kwargs: The chat template gets these variables, such as
            {"enable_thinking": false}.
    """

    max_length: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    # The public name of the learner that carries the algorithm out.
    learner: ClassVar[str] = "SFTLearner"
    # The columns of the data that it reads, as `data.review` names such sets.
    data_format: ClassVar[str] = "sft"

    @property
    def algo_variant(self) -> str:
        """The algorithm's name, which the progress bar shows."""
        return self.data_format

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuses values out of range. Learners call it too, in case `__post_init__` does not."""
        checks.at_least(self, 2, "max_length")


@dataclass(slots=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Supervised fine-tuning.

    Args:
        loss_fn: This registered SFT loss is minimised.
    """

    loss_fn: str = "cross_entropy"


@dataclass(slots=True, kw_only=True)
class PreferenceConfig(SupervisedConfig):
    """A loss on pairs. The loss gets each field as a keyword argument.

    Args:
        loss_fn: This registered preference loss is minimised.
        beta: The loss scales the margin between the two answers by this.
    """

    loss_fn: str = "dpo"
    beta: float = 0.1
    learner: ClassVar[str] = "DPOLearner"
    data_format: ClassVar[str] = "dpo"

    @property
    def algo_variant(self) -> str:
        return self.loss_fn

    def check(self) -> None:
        SupervisedConfig.check(self)
        checks.positive(self, "beta")


@dataclass(slots=True, kw_only=True)
class DPOConfig(PreferenceConfig):
    """Direct Preference Optimization (Rafailov et al. 2023, arXiv:2305.18290).

    Args:
        label_smoothing: Assume that this share of pairs has the wrong label.
    """

    label_smoothing: float = 0.0

    def check(self) -> None:
        PreferenceConfig.check(self)
        checks.below(self, 0.5, "label_smoothing")


@dataclass(slots=True, kw_only=True)
class IPOConfig(PreferenceConfig):
    """Identity Preference Optimization (Azar et al. 2023, arXiv:2310.12036).

    Args:
        length_normalize: Divide each answer's log-ratio by its length.
    """

    loss_fn: str = "ipo"
    length_normalize: bool = True


@dataclass(slots=True, kw_only=True)
class SimPOConfig(PreferenceConfig):
    """Simple Preference Optimization (Meng et al. 2024, arXiv:2405.14734). It needs no reference.

    Args:
        gamma: The chosen answer should lead by this margin.
    """

    loss_fn: str = "simpo"
    beta: float = 2.0
    gamma: float = 0.5


@dataclass(slots=True, kw_only=True)
class ORPOConfig(PreferenceConfig):
    """Odds Ratio Preference Optimization (Hong et al. 2024, arXiv:2403.07691).

    It needs no reference.
    """

    loss_fn: str = "orpo"


@dataclass(slots=True, kw_only=True)
class KTOConfig(SupervisedConfig):
    """Kahneman-Tversky Optimization (Ethayarajh et al. 2024, arXiv:2402.01306).

    Args:
        beta: The loss scales each answer's log-ratio to the reference by this.
        desirable_weight: The rows whose label is true have this weight in the loss.
        undesirable_weight: The rows whose label is false have this weight in the loss.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    learner: ClassVar[str] = "KTOLearner"
    data_format: ClassVar[str] = "kto"

    def check(self) -> None:
        SupervisedConfig.check(self)
        checks.positive(self, "beta", "desirable_weight", "undesirable_weight")


@dataclass(slots=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """A Bradley-Terry reward model.

    A `margin` column, if there is one, is the lead that each pair's chosen answer should have.

    Args:
        center_coef: A penalty that keeps scores around zero has this weight.
    """

    center_coef: float = 0.0
    learner: ClassVar[str] = "RewardLearner"
    data_format: ClassVar[str] = "reward"

    def check(self) -> None:
        SupervisedConfig.check(self)
        checks.at_least(self, 0, "center_coef")


@dataclass(slots=True, kw_only=True)
class DistillConfig(SupervisedConfig):
    """Distillation (Hinton et al. 2015, arXiv:1503.02531; Agarwal et al. 2023, arXiv:2306.13649).

    Args:
        divergence: This divergence between the teacher's and the student's distribution of each
            token is minimised.
        jsd_beta: With "jsd", the teacher has this share of the mixture.
        distill_temperature: Both distributions are taken at this temperature, and the divergence
            is multiplied by its square.
        alpha: The divergence has this share of the loss. The rest is the cross-entropy of the
            given tokens.
        on_policy_share: The student samples its own answer to this share of the rows. Those have
            no cross-entropy.
    """

    divergence: Divergence = "forward_kl"
    jsd_beta: float = 0.5
    distill_temperature: float = 1.0
    alpha: float = 1.0
    on_policy_share: float = 0.0
    learner: ClassVar[str] = "DistillLearner"

    @property
    def algo_variant(self) -> str:
        return "distill"

    def check(self) -> None:
        SupervisedConfig.check(self)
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
