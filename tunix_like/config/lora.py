"""Settings of low-rank adaptation."""

from dataclasses import dataclass, field

from tunix_like.config import checks
from tunix_like.errors import require


@dataclass(slots=True, kw_only=True)
class LoRAConfig:
    """Train only a low-rank update, `scale * B @ A`, to each target layer (Hu et al. 2021, arXiv:2106.09685).

    Args:
        rank: Of the update.
        alpha: The scale is alpha / rank. The default is twice the rank.
        targets: Endings of layer names, such as q_proj or layers.0.mlp.up_proj. The default is every layer's linears.
        rank_stabilized: Whether the scale is alpha / sqrt(rank) (Kalajdzievski 2023, arXiv:2312.03732).
        base_bits: 8 or 4, to hold the frozen layers' weights quantised (QLoRA).
        seed: Decides the initial A.
    """

    rank: int = 16
    alpha: float | None = None
    targets: list[str] = field(default_factory=list)
    rank_stabilized: bool = False
    base_bits: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        checks.at_least(self, 1, "rank")
        checks.positive(self, "alpha")
        require(
            self.base_bits in (None, 4, 8), f"base_bits must be 4 or 8, but is {self.base_bits}."
        )
        require(
            not isinstance(self.targets, str),
            f"targets must be a list of names, but is {self.targets!r}.",
        )

    @property
    def effective_alpha(self) -> float:
        return 2 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        return self.effective_alpha / (self.rank**0.5 if self.rank_stabilized else self.rank)
