"""Neural metrics of translation, which run in a worker process."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.registry import register_scorer
from tunix_like.rewards.golds import final_answers, gold_texts, usable_gold
from tunix_like.rewards.workers import Worker


class NeuralScorer:
    """Scores each completion as a translation of the `source` column, against the `answer` column if it reads one.

    With several references, the best score counts. A completion without a final answer gets the metric's lowest score.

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
    lowest_score: ClassVar[float] = 0.0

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
        require(
            self._use_reference or self.references != "needed", f"{self.name} needs references."
        )
        setup |= {
            "kind": self.kind,
            "model": model or self.default_model,
            "batch_size": batch_size,
            "device": device,
        }
        self.options = {"model": setup["model"], "use_reference": self._use_reference}
        self._worker = Worker(python, setup)
        self._worker.start()

    def check_row(self, row: Row) -> None:
        """Refuses a row whose source or reference can't be read."""
        source = row.get("source")
        require(
            isinstance(source, str),
            f"{self.name} needs a text in the column 'source', not {source!r:.80}.",
        )
        if self._use_reference:
            require(
                "answer" in row or self.references != "needed",
                f"{self.name} needs a column 'answer'.",
            )
            gold_texts(row.get("answer"))

    def __call__(
        self,
        completions: Sequence[str],
        source: Sequence[str],
        answer: Sequence[Any] | None = None,
        prefill: Sequence[str] | None = None,
    ) -> list[float | None]:
        require(
            answer is not None or self.references != "needed",
            f"{self.name} needs a column 'answer'.",
        )
        scores: list[float | None] = [None] * len(completions)
        segments: list[dict[str, str]] = []
        owners: list[int] = []  # for each segment, its completion
        for i, (original, translation) in enumerate(
            zip(source, final_answers(completions, prefill), strict=True)
        ):
            references: list[dict[str, str]] = [{}]
            if self._use_reference and answer is not None:
                references = [{"ref": text} for text in usable_gold(gold_texts, answer[i])]
            if not references or not isinstance(original, str):
                continue
            if not translation:
                scores[i] = self.lowest_score
                continue
            segments += [
                {"src": original, "mt": translation} | reference for reference in references
            ]
            owners += [i] * len(references)

        for i, value in zip(owners, self._worker.ask(segments) if segments else [], strict=True):
            best = scores[i]
            scores[i] = self.sign * value if best is None else max(best, self.sign * value)
        return scores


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
    kind = "metricx"
    sign = -1
    lowest_score = -25.0

    def __init__(self, tokenizer: str = "google/mt5-xl", **options: Any) -> None:
        super().__init__(tokenizer=tokenizer, **options)


@register_scorer("metricx_qe")
class MetricXQE(MetricX):
    name, references = "metricx_qe", "never"
