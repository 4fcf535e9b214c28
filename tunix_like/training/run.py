"""What a training run shows and leaves behind."""

import contextlib
from pathlib import Path
from typing import Any, Self

from tunix_like.config.training import TrainingConfig
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.export import export
from tunix_like.models.folder import Tokenizer
from tunix_like.training.metrics import Metrics, RunLog, Tally
from tunix_like.training.progress import Progress

DROPS_SHOWN = 3
# A run in which this many rows were dropped before any was used is not going to find one.
MOST_DROPS_BEFORE_USE = 10_000


class Run:
    def __init__(self, name: str, config: TrainingConfig, done: int, total: int, recipe: str | None) -> None:
        self.folder = Path(config.output_dir).expanduser() if config.output_dir else None
        self._stack, self._log = contextlib.ExitStack(), None
        self._progress = Progress(name, done, total, config.progress)
        self._used, self._dropped, self._first_drop = done > 0, 0, ""
        if self.folder:
            require(
                done or not any((self.folder / name).exists() for name in ("metrics.jsonl", "model")),
                f"{self.folder} already holds a run. Choose another output_dir.",
            )
            self._log = self._stack.enter_context(contextlib.closing(RunLog(self.folder)))
            if recipe:
                (self.folder / "config.yaml").write_text(recipe, encoding="utf-8")

    def __enter__(self) -> Self:
        self._stack.enter_context(self._progress)
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def stepped(self, step: int, metrics: Metrics, tally: Tally) -> None:
        for reason in tally.dropped[: max(DROPS_SHOWN - self._dropped, 0)]:
            self._progress.say(f"Dropped {reason}")
        self._first_drop = self._first_drop or next(iter(tally.dropped), "")
        self._dropped += len(tally.dropped)
        self._used |= bool(tally.rows_used)
        if self._dropped >= MOST_DROPS_BEFORE_USE:
            self._require_use()
        self._progress.step(step, metrics)
        if self._log:
            self._log.append("samples.jsonl", step, tally.samples)
            self._log.append("dropped.jsonl", step, [{"reason": reason} for reason in tally.dropped])

    def evaluated(self, step: int, results: Metrics, samples: list[dict[str, Any]]) -> Metrics:
        metrics = {f"eval/{name}": value for name, value in results.items()}
        self._progress.evaluation(step, metrics)
        if self._log:
            self._log.metrics(step, metrics, "eval.jsonl")
            self._log.append("samples.jsonl", step, [{**sample, "held_out": True} for sample in samples])
        return metrics

    def record(self, step: int, metrics: Metrics) -> None:
        if self._log:
            self._log.metrics(step, metrics)

    def finish(self, model: Decoder, tokenizer: Tokenizer) -> None:
        self._require_use()
        if self._dropped:
            self._progress.say(
                f"{self._dropped} rows were dropped." + (" dropped.jsonl lists them." if self._log else "")
            )
        if self.folder:
            if model.source.lora:
                export(model, tokenizer, self.folder / "adapter", merge=False)
            self._progress.say(f"The trained model is in {export(model, tokenizer, self.folder / 'model')}")

    def _require_use(self) -> None:
        require(self._used or not self._dropped, f"No row is left to use. {self._first_drop}")
