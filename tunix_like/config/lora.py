"""The settings of low-rank adaptation (LoRA)."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunix_like.config import checks
from tunix_like.errors import UserError, require


@dataclass(slots=True, kw_only=True)
class LoRAConfig:
    """Train a low-rank update to each target layer, and keep the layer's own weights frozen.

    A layer with weight `W` computes with `W + scale * B @ A`, where only `A` and `B` are trained
    (Hu et al. 2021, arXiv:2106.09685).

    Args:
        rank: Set the rank of each update. A higher rank can learn more, and takes more memory.
        alpha: Set how strongly the update counts: its scale is alpha / rank. The default is twice
            the rank.
        targets: List the layers to adapt by the endings of their names, such as q_proj or
            layers.0.mlp.up_proj. The default is all linear layers in the decoder's blocks. You can
            also name embed_tokens and lm_head.
        dropout: Zero this share of each adapter's inputs while the gradient is computed, against
            overfitting. Sampling, scoring and evaluation have no dropout.
        use_dora: Turn this on to also train the length of each row of a target's weight (DoRA; Liu
            et al. 2024, arXiv:2402.09353).
        rank_pattern: Give some layers another rank, by regular expressions for the endings of their
            names, as in {"down_proj": 64}. The first that matches is used.
        alpha_pattern: Give some layers another alpha, in the same way.
        modules_to_save: List modules to train in full beside the adapters, by the endings of their
            names, such as lm_head or norm.
        ensure_weight_tying: If the head is tied to the embedding, turn this on to give them one
            adapter, or one saved weight. By default each has its own, and the export is untied.
        rank_stabilized: Turn this on to make the scale alpha / sqrt(rank), which suits high ranks
            (rsLoRA; Kalajdzievski 2023, arXiv:2312.03732).
        base_bits: Set this to 8 or 4 to save memory by quantising the frozen layers' weights to
            that many bits (QLoRA).
        seed: Change this seed to draw different initial values for A.
    """

    rank: int = 16
    alpha: float | None = None
    targets: list[str] = field(default_factory=list)
    dropout: float = 0.0
    use_dora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)
    ensure_weight_tying: bool = False
    rank_stabilized: bool = False
    base_bits: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        checks.at_least(self, 1, "rank")
        checks.positive(self, "alpha")
        require(
            self.base_bits in (None, 4, 8), f"base_bits must be 4 or 8, but is {self.base_bits}."
        )
        checks.below(self, 1, "dropout")
        for name in ("targets", "modules_to_save"):
            value = getattr(self, name)
            require(
                not isinstance(value, str), f"{name} must be a list of names, but is {value!r}."
            )
        for name, number in (("rank_pattern", int), ("alpha_pattern", int | float)):
            for pattern, value in getattr(self, name).items():
                first_match([pattern], "")  # It refuses what is no regular expression.
                require(
                    isinstance(value, number) and 0 < value < math.inf,
                    f"{name} must give numbers above 0, but gives {value!r} for {pattern!r}.",
                )

    @property
    def effective_alpha(self) -> float:
        """The value of `alpha`, with its default filled in."""
        return 2 * self.rank if self.alpha is None else self.alpha

    def rank_and_scale(self, layer: str) -> tuple[int, float]:
        """Returns a layer's rank, and the factor by which its `B @ A` is multiplied."""
        rank = self.rank_pattern.get(first_match(self.rank_pattern, layer), self.rank)
        alpha = self.alpha_pattern.get(first_match(self.alpha_pattern, layer), self.effective_alpha)
        return rank, alpha / (rank**0.5 if self.rank_stabilized else rank)


def first_match(patterns: Iterable[str], layer: str) -> str:
    """Returns the first pattern that matches a layer's name from a dot on, as in PEFT, or ""."""
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return pattern
        except re.error as error:
            raise UserError(f"{pattern!r} is not a regular expression: {error.msg}.") from error
    return ""
