"""Neural metrics of translation (COMET and MetricX), which run in a worker process."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.registry import register_scorer
from tunix_like.rewards.golds import final_answers, gold_texts, usable_gold
from tunix_like.rewards.worker_process import Worker

# What the metrics score: "src" is the source, "mt" its translation, and "ref" a reference, if any.
Segment = dict[str, str]
ReferenceUse = Literal["needed", "optional", "never"]


class NeuralScorer:
    """Scores each completion as a translation of the `source` column.

    A metric that reads references takes them from the `answer` column, and the best score among
    them counts. A completion without a final answer gets the metric's lowest score.

    Args:
        python: An interpreter that has the metric's packages.
        model: A hub id, or a local checkpoint.
        use_reference: Whether the model is shown the answer, if the metric can use one.
        batch_size: The segments in one forward pass.
        device: The torch device that the model runs on.
        **setup: Further arguments for the metric's handler in `worker_main.py`.
    """

    name: ClassVar[str]
    kind: ClassVar[str] = "comet"  # the handler in `worker_main.py`
    default_model: ClassVar[str]
    references: ClassVar[ReferenceUse]
    sign: ClassVar[int] = 1  # -1 for a metric whose lower values are the better ones
    lowest_score: ClassVar[float] = 0.0

    def __init__(
        self,
        python: str = sys.executable,
        model: str | None = None,
        use_reference: bool = True,
        batch_size: int = 16,
        device: str = "cpu",
        **setup: object,
    ) -> None:
        self.__name__ = self.name
        self._use_reference = use_reference and self.references != "never"
        if self.references == "needed":
            require(self._use_reference, f"{self.name} needs references.")
        model = model or self.default_model
        self.options = {"model": model, "use_reference": self._use_reference}
        setup |= {"kind": self.kind, "model": model, "batch_size": batch_size, "device": device}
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
            self._check_answer_column(is_present="answer" in row)
            gold_texts(row.get("answer"))

    def _check_answer_column(self, *, is_present: bool) -> None:
        if self.references == "needed":
            require(is_present, f"{self.name} needs a column 'answer'.")

    def __call__(
        self,
        completions: Sequence[str],
        source: Sequence[str],
        answer: Sequence[object] | None = None,
        prefill: Sequence[str] | None = None,
    ) -> list[float | None]:
        """Returns each completion's score, or None if its row has no usable source or reference."""
        self._check_answer_column(is_present=answer is not None)
        translations = final_answers(completions, prefill)
        scores: list[float | None] = [None] * len(completions)
        segments: list[Segment] = []
        completion_indices: list[int] = []  # for each segment, the completion that it belongs to
        for index, (original, translation) in enumerate(zip(source, translations, strict=True)):
            if not isinstance(original, str):
                continue
            segment = {"src": original, "mt": translation}
            if self._use_reference and answer is not None:
                references = usable_gold(gold_texts, answer[index])
                new_segments = [segment | {"ref": reference} for reference in references]
            else:
                new_segments = [segment]
            if translation:
                segments += new_segments
                completion_indices += [index] * len(new_segments)
            elif new_segments:
                scores[index] = self.lowest_score

        metric_values = self._worker.ask(segments) if segments else []
        for index, value in zip(completion_indices, metric_values, strict=True):
            score = self.sign * value
            best = scores[index]
            scores[index] = score if best is None else max(best, score)
        return scores


@register_scorer("comet")
class Comet(NeuralScorer):
    """Gives the COMET-22 score, which needs a reference."""

    name = "comet"
    default_model = "Unbabel/wmt22-comet-da"
    references = "needed"


@register_scorer("cometkiwi")
class CometKiwi(NeuralScorer):
    """Gives the CometKiwi score, which reads no reference."""

    name = "cometkiwi"
    default_model = "Unbabel/wmt22-cometkiwi-da"
    references = "never"


@register_scorer("xcomet")
class XComet(NeuralScorer):
    """Gives the xCOMET score, which reads a reference if the data has an `answer` column."""

    name = "xcomet"
    default_model = "Unbabel/XCOMET-XL"
    references = "optional"


@register_scorer("metricx")
class MetricX(NeuralScorer):
    """Gives minus MetricX-24's error score, from -25 to 0."""

    name = "metricx"
    kind = "metricx"
    default_model = "google/metricx-24-hybrid-large-v2p6"
    references: ClassVar[ReferenceUse] = "needed"
    sign = -1
    lowest_score = -25.0

    def __init__(self, tokenizer: str = "google/mt5-xl", **options: Any) -> None:
        super().__init__(tokenizer=tokenizer, **options)


@register_scorer("metricx_qe")
class MetricXQE(MetricX):
    """Gives the `metricx` score without a reference (quality estimation)."""

    name = "metricx_qe"
    references = "never"
