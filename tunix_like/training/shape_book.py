"""Chooses the padded shape of each micro-batch, so that compilation soon stops."""

from typing import NamedTuple

from tunix_like.models.spec import ModelSpec
from tunix_like.shapes import bucket, round_up
from tunix_like.training.budget import PADDING_ALLOWANCE, SLOTS_PER_TOKEN, Budget


class Shape(NamedTuple):
    """For one data shard. As a need, `chunk` is the number of pairs to score."""

    tokens: int
    rows: int
    width: int
    chunk: int


class ShapeBook:
    """The shapes compiled so far.

    The first ones are tight, which suits data of one length. Each further shape is rounded more coarsely, and must
    save more over the best known one to be worth compiling.
    """

    def __init__(self) -> None:
        self.shapes: list[Shape] = []

    def fit(self, need: Shape, budget: Budget, spec: ModelSpec) -> Shape:
        fresh = self._round(need, budget)
        known = [shape for shape in self.shapes if _holds(shape, need) and _fits(shape, fresh, budget)]
        best = min(known, key=lambda shape: _cost(shape, need, spec), default=None)
        if best and _cost(best, need, spec) <= 1.12 ** len(self.shapes) * _cost(fresh, need, spec):
            return best
        self.shapes.append(fresh)
        return fresh

    def _round(self, need: Shape, budget: Budget) -> Shape:
        fine = 16 if len(self.shapes) < 1 else 4 if len(self.shapes) < 4 else 2
        chunks = max(-(-need.chunk // budget.chunk), 1)
        tokens = min(bucket(need.tokens, fine, least=32), round_up(max(budget.limit, need.tokens), 32))
        rows, width = bucket(need.rows, max(fine // 2, 1)), bucket(need.width, max(fine // 2, 1), least=32)
        return Shape(tokens, rows, width, bucket(-(-need.chunk // chunks), fine, least=16))


def _cost(shape: Shape, need: Shape, spec: ModelSpec) -> float:
    """Roughly, the multiplications of a forward pass."""
    layer, dim = spec.layers[0], spec.dim
    queries = layer.mixer.widths[1]
    dense = shape.tokens * dim * 3 * (queries + layer.mlp.width * layer.mlp.active)
    attention = shape.rows * shape.width * queries * (2 * shape.width + 256)  # 256 stands for the gathers
    return len(spec.layers) * (dense + attention) + round_up(need.chunk, shape.chunk) * dim * spec.vocab_size


def _holds(shape: Shape, need: Shape) -> bool:
    return shape.tokens >= need.tokens and shape.rows >= need.rows and shape.width >= need.width


def _fits(shape: Shape, fresh: Shape, budget: Budget) -> bool:
    """Whether a shape that was chosen under another budget is within this one."""
    most = max(PADDING_ALLOWANCE * budget.limit, fresh.tokens)
    return shape.tokens <= most and shape.rows * shape.width <= max(
        2 * SLOTS_PER_TOKEN * most, fresh.rows * fresh.width
    )
