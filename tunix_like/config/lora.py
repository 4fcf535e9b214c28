"""The settings of low-rank adaptation (LoRA)."""

from dataclasses import dataclass, field

from tunix_like.config import checks
from tunix_like.errors import require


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
            layers.0.mlp.up_proj. The default is all linear layers in the decoder's blocks.
        rank_stabilized: Turn this on to make the scale alpha / sqrt(rank), which suits high ranks
            (rsLoRA; Kalajdzievski 2023, arXiv:2312.03732).
        base_bits: Set this to 8 or 4 to save memory by quantising the frozen layers' weights to
            that many bits (QLoRA).
        seed: Change this seed to draw different initial values for A.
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
        """The value of `alpha`, with its default filled in."""
        return 2 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        """The factor by which `B @ A` is multiplied."""
        divisor = self.rank**0.5 if self.rank_stabilized else self.rank
        return self.effective_alpha / divisor
