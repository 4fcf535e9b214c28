"""Chooses the padded shapes of micro-batches and of the head's chunks, so that compilation soon stops."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tunix_like.batching.budget import PADDING_ALLOWANCE, SLOTS_PER_TOKEN, Budget
from tunix_like.kernels.tree_attention import TILE
from tunix_like.models.spec import ModelSpec
from tunix_like.shapes import bucket, round_up

Sizes = tuple[int, ...]

# Roughly, the multiplications of the forward passes that could be trained on in the time of one compilation.
COMPILATION = {"cpu": 1e11, "gpu": 5e14, "tpu": 2e14}
# A shape is worth compiling only if it saves this factor.
LEAST_GAIN = 1.12


class Shape(NamedTuple):
    """For one data shard. Without a view, `rows` and `width` are 0."""

    tokens: int
    rows: int
    width: int


class _Known:
    """The shapes that one program was compiled for.

    The first ones are tight, which suits data of one length. Each further shape is rounded more coarsely, and must
    save more at once, or else wait until padding has wasted as much time as compiling takes.
    """

    def __init__(self, shapes: Any = (), wasted: float = 0.0) -> None:
        self.shapes: list[Sizes] = list(map(tuple, shapes))
        self.wasted = wasted

    def fit(
        self,
        need: Sizes,
        rounded: Callable[[int], Sizes],
        cost: Callable[[Sizes], float],
        allowed: Callable[[Sizes], bool],
    ) -> Sizes:
        """`rounded` takes the rungs between two powers of two. `cost` is in compilations."""
        count = len(self.shapes)
        fresh = rounded(16 if count < 1 else 4 if count < 4 else 2)
        usable = [
            shape for shape in self.shapes if all(map(operator.ge, shape, need)) and allowed(shape)
        ]
        if (best := min(usable, key=cost, default=None)) and cost(best) <= LEAST_GAIN**count * cost(
            fresh
        ):
            fresh = rounded(8)
            if cost(best) <= LEAST_GAIN * cost(fresh):
                return best
            self.wasted += cost(best) - cost(fresh)
            if self.wasted < count:
                return best
        self.shapes, self.wasted = [*self.shapes, fresh], 0.0
        return fresh


class ShapeBook:
    def __init__(self, state: Any = ((), ())) -> None:
        self.layers, self.head = (_Known(*one) for one in state)

    def state(self) -> Any:
        return [(known.shapes, known.wasted) for known in (self.layers, self.head)]

    def shape(self, need: Shape, budget: Budget, spec: ModelSpec, platform: str) -> Shape:
        def rounded(rungs: int) -> Sizes:
            least, coarser = TILE if budget.flat else 32, max(rungs // 2, 1)
            tokens = min(
                bucket(need.tokens, rungs, least), round_up(max(budget.limit, need.tokens), least)
            )
            return (
                (tokens, 0, 0)
                if budget.flat
                else (tokens, bucket(need.rows, coarser), bucket(need.width, coarser, 32))
            )

        def cost(shape: Sizes) -> float:
            (tokens, rows, width), layer = shape, spec.layers[0]
            queries = layer.mixer.widths[1]
            dense = tokens * spec.dim * 3 * (queries + layer.mlp.width * layer.mlp.active)
            attention = rows * width * queries * (2 * width + 256)  # 256 stands for the gathers
            return len(spec.layers) * (dense + attention) / COMPILATION[platform]

        def within_budget(shape: Sizes) -> bool:
            """A known shape may have been chosen under another one."""
            if bool(shape[1]) == budget.flat:
                return False
            tokens, rows, width = rounded(2)
            most = max(PADDING_ALLOWANCE * budget.limit, tokens)
            return shape[0] <= most and shape[1] * shape[2] <= max(
                2 * SLOTS_PER_TOKEN * most, rows * width
            )

        return Shape(*self.layers.fit(need, rounded, cost, within_budget))

    def chunks(self, pairs: int, budget: Budget, spec: ModelSpec, platform: str) -> list[int]:
        """The sizes of the chunks that hold this many pairs: full ones, and then one for the rest."""
        full, rest = divmod(pairs - 1, budget.chunk)
        last = self.head.fit(
            (rest + 1,),
            lambda rungs: (bucket(rest + 1, rungs, budget.chunk // 8),),
            lambda size: (
                (full * budget.chunk + size[0]) * spec.dim * spec.vocab_size / COMPILATION[platform]
            ),
            lambda size: size[0] <= budget.chunk,
        )
        return [budget.chunk] * full + [last[0]]
