"""Scorers that run in a worker process: symbolic mathematics, and neural metrics of translation."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from tunix_like.errors import require
from tunix_like.registry import register_scorer
from tunix_like.rewards.answers import FINAL_MARK
from tunix_like.rewards.workers import Isolated, Worker


def math(completions: Sequence[str], answer: Sequence[Any]) -> list[float | None]:
    from math_verify import parse, verify

    def equal(text: str, gold: str) -> float:
        # A bare answer is LaTeX without its dollars.
        return float(verify(parse(gold if "$" in gold or "\\boxed" in gold else f"${gold}$"), parse(text)))

    pairs = zip(completions, answer, strict=True)
    return [None if gold is None else equal(text, str(gold).rpartition(FINAL_MARK)[2].strip()) for text, gold in pairs]


@register_scorer("math")
class MathEquivalence(Isolated):
    """1 if math-verify finds the completion's result equal to the answer. It needs a main thread, so it gets one."""

    def __init__(self, timeout: float = 20.0, workers: int | None = None) -> None:
        super().__init__(math, timeout, 0.0, workers)


class NeuralScorer:
    """Scores each completion as a translation of the `source` column, against the `answer` column if it reads one.

    Args:
        python: An interpreter that has the metric's packages.
        model: A hub id, or a local checkpoint.
        use_reference: Whether the model is shown the answer. By default, whenever the metric can use one.
    """

    name: ClassVar[str]
    kind: ClassVar[str] = "comet"
    default_model: ClassVar[str]
    references: ClassVar[str]  # "needed", "optional" or "never"
    sign: ClassVar[int] = 1

    def __init__(
        self,
        python: str = sys.executable,
        model: str | None = None,
        use_reference: bool = True,
        batch_size: int = 16,
        device: str = "cpu",
        **setup: Any,
    ) -> None:
        self.__name__, self._use_reference = self.name, use_reference and self.references != "never"
        require(self._use_reference or self.references != "needed", f"{self.name} needs references.")
        setup |= {"kind": self.kind, "model": model or self.default_model, "batch_size": batch_size, "device": device}
        self.options = {"model": setup["model"], "use_reference": self._use_reference}
        self._worker = Worker(python, setup)
        self._worker.start()

    def __call__(
        self, completions: Sequence[str], source: Sequence[str], answer: Sequence[Any] | None = None
    ) -> list[float]:
        segments = [
            {"src": text, "mt": completion.strip()} for text, completion in zip(source, completions, strict=True)
        ]
        if self._use_reference and (answer is not None or self.references == "needed"):
            require(
                answer and all(isinstance(gold, str) for gold in answer), f"{self.name} needs a text in each answer."
            )
            segments = [segment | {"ref": gold} for segment, gold in zip(segments, answer or [], strict=True)]
        return [self.sign * score for score in self._worker.ask(segments)]


@register_scorer("comet")
class Comet(NeuralScorer):
    name, default_model, references = "comet", "Unbabel/wmt22-comet-da", "needed"


@register_scorer("cometkiwi")
class CometKiwi(NeuralScorer):
    name, default_model, references = "cometkiwi", "Unbabel/wmt22-cometkiwi-da", "never"


@register_scorer("xcomet")
class XComet(NeuralScorer):
    name, default_model, references = "xcomet", "Unbabel/XCOMET-XL", "optional"


@register_scorer("metricx")
class MetricX(NeuralScorer):
    """Minus MetricX-24's error score: from -25 to 0."""

    name, default_model, references = "metricx", "google/metricx-24-hybrid-large-v2p6", "needed"
    kind, sign = "metricx", -1

    def __init__(self, tokenizer: str = "google/mt5-xl", **options: Any) -> None:
        super().__init__(tokenizer=tokenizer, **options)


@register_scorer("metricx_qe")
class MetricXQE(MetricX):
    name, references = "metricx_qe", "never"
