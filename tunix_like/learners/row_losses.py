"""Measures a supervised learner's loss on each held-out row, and not only on all of them."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from tunix_like.data.chat import default_template
from tunix_like.data.contents import trained_columns
from tunix_like.data.order import row_at
from tunix_like.data.rows import LocatedRow, Row, Rows, as_rows
from tunix_like.errors import require
from tunix_like.learners.supervised import SupervisedBatch, SupervisedLearner
from tunix_like.metrics import Metrics, MetricsBuffer
from tunix_like.rl import results, summary
from tunix_like.rl.results import Evaluation, Record, RowValues
from tunix_like.runs.drops import DropCounter
from tunix_like.shapes import bucket
from tunix_like.training.batch_loss import LEAST_WIDTH


def evaluate_loss(learner: SupervisedLearner, rows: Rows | Iterable[Row]) -> Evaluation:
    """Returns the learner's held-out loss and its metrics, over all rows and for each of them.

    Args:
        learner: Any learner from data, such as an `SFTLearner` or a `DPOLearner`. Its model does
            not change.
        rows: The rows to measure. The record of one that is dropped gives the reason.
    """
    require(
        isinstance(learner, SupervisedLearner),
        f"A {type(learner).__name__} has no loss on given rows. Use evaluate_answers.",
    )
    require(
        getattr(learner.algo_config, "on_policy_share", 0) in (0, 1),
        "A loss for each row needs all rows treated alike. Set on_policy_share to 0 or 1.",
    )
    learner._follow_settings()
    indexed = as_rows(rows)
    default_template.set_if_needed(learner.tokenizer, indexed)
    located = [row_at(indexed, i) for i in range(len(indexed))]
    records = [_record_of(row, i + 1, learner._data_format) for i, row in enumerate(located)]
    metrics_buffer = MetricsBuffer()
    by_row: dict[str, RowValues] = {}
    measure = _Measure(learner)

    for batch, indices in _batches(learner, located, records, metrics_buffer):
        with learner._naming_the_longest([located[i] for i in indices]):
            learner._add_model_outputs(batch, metrics_buffer)
            of_rows, of_batch = measure(batch)
        metrics_buffer.add_means(of_batch, learner._evaluation_weight(batch))
        for name, measured in of_rows.items():
            column = by_row.setdefault(name, RowValues.empty(len(located)))
            column.values[indices] = measured.values
            column.weights[indices] = measured.weights
            for index, value in zip(indices, measured.values, strict=True):
                records[index][name] = summary.as_json_value(value)
    DropCounter().add(metrics_buffer).require_usable_row()

    means = {name: float(np.average(x.values, weights=x.weights)) for name, x in by_row.items()}
    return Evaluation(means | metrics_buffer.reduce(), records, by_row, results.digest_of(located))


def _record_of(row: LocatedRow, number: int, data_format: str) -> Record:
    texts = {name: row[name] for name in trained_columns(row, data_format)}
    if "completion" in texts:  # In the records of answers, the completion is the model's own.
        texts["gold"] = texts.pop("completion")
    return {"row": number, "source": row.where} | summary.as_json_value(texts)


def _batches(
    learner: SupervisedLearner,
    rows: Sequence[LocatedRow],
    records: list[Record],
    metrics_buffer: MetricsBuffer,
) -> Iterator[tuple[SupervisedBatch, list[int]]]:
    """Yields each batch with the indices of its rows. A dropped row's record gets the reason."""
    size = learner._eval_batch_size
    for start in range(0, len(rows), size):
        indices = list(range(start, min(start + size, len(rows))))
        dropped_before = len(metrics_buffer.dropped)
        batch = learner._held_out_batch(rows[start : start + size], start, metrics_buffer)
        if reasons := metrics_buffer.dropped[dropped_before:]:
            dropped = [i for i in indices if not learner._keeps(rows[i])]
            for index, reason in zip(dropped, reasons, strict=True):
                records[index]["dropped"] = reason.removeprefix(f"{rows[index].where}: ")
            indices = [i for i in indices if "dropped" not in records[i]]
        if batch:
            yield batch, indices


class _Measure:
    """Runs a learner's model and loss on a batch, and keeps the values of its rows apart."""

    def __init__(self, learner: SupervisedLearner) -> None:
        self._learner = learner
        self._objective = learner._current_objective()
        self._loss = jax.jit(learner._loss)

    def __call__(self, batch: SupervisedBatch) -> tuple[dict[str, RowValues], Metrics]:
        """Returns the metrics that each row has, and those that only the whole batch has."""
        if not self._objective.exact_width:
            batch = _widened(batch)
        loss_batch = self._learner._loss_batch(batch)
        readout: Any = self._objective.readout  # Distillation's differs from chunk to chunk.
        outputs = self._learner.trainer.score(batch.sequences(), readout)
        losses, metrics = jax.device_get(self._loss(outputs, loss_batch.inputs))
        require(
            losses.ndim,
            "This loss is one number for a whole batch, so a row has no loss of its own. "
            "Return a value for each token, sequence or pair.",
        )

        of_rows = {}
        of_batch = {}
        for name, values in ({"loss": losses} | dict(metrics)).items():
            counts = _counts(np.shape(values), batch.response_mask)
            if counts is None:
                of_batch[name] = float(np.mean(values))
                continue
            # A pair's value belongs to the row of its first sequence.
            row_of_value = batch.group_ids[:: len(batch.group_ids) // len(counts)]
            weights = np.bincount(row_of_value, _sums(counts))
            totals = np.bincount(row_of_value, _sums(np.where(counts, values, 0)))
            of_rows[name] = RowValues(totals / np.maximum(weights, 1), weights)
        return of_rows, of_batch


def _counts(shape: tuple[int, ...], mask: Bool[np.ndarray, "b t"]) -> np.ndarray | None:
    """Returns which values of this shape count, or None if they don't belong to single rows."""
    if shape == mask.shape:
        return mask
    is_by_sequence_or_pair = len(shape) == 1 and len(mask) in (shape[0], 2 * shape[0])
    return np.ones(shape, bool) if is_by_sequence_or_pair else None


def _sums(values: np.ndarray) -> Float[np.ndarray, " n"]:
    return values.reshape(len(values), -1).sum(1, dtype=np.float64)


def _widened(batch: SupervisedBatch) -> SupervisedBatch:
    """Pads a batch to one of a few widths, so that the loss is not compiled for every batch."""
    width = batch.token_ids.shape[1]
    padding = [(0, 0), (0, bucket(width, least=LEAST_WIDTH) - width)]
    return dataclasses.replace(
        batch,
        token_ids=np.pad(batch.token_ids, padding),
        response_mask=np.pad(batch.response_mask, padding),
    )
