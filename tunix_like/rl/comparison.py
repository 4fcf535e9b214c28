"""Compares two models row by row, with an interval that says whether the difference is real.

Some rows are hard for both models. Pairing takes that out, so the interval is narrower than the
two models' own intervals suggest.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from tunix_like.errors import require
from tunix_like.rl.results import Evaluation, Record, RowValues

# A 95% interval leaves 2.5% on each side.
UPPER_QUANTILE = 0.975
# These fields of a record come from the data, and so are the same for both models.
FIELDS_OF_THE_ROW = ("row", "sample", "source", "prompt", "gold", "chosen", "rejected", "text")


class Difference(NamedTuple):
    """One model's figure less another's, with its 95% interval."""

    mean: float
    low: float
    high: float


def compare(evaluation: Evaluation, baseline: Evaluation) -> Evaluation:
    """Returns `evaluation` with the baseline's results beside its own, and the differences.

    Each metric that the rows have, such as `reward` or `loss`, gets `difference/NAME`, which is
    its value less the baseline's, and a paired 95% interval in `difference/NAME_low` and
    `difference/NAME_high`. Only the rows that both models were scored on count. The baseline's own
    metrics, and its fields in the records, have "baseline/" before their names.
    """
    require(
        evaluation.rows_digest == baseline.rows_digest,
        "The two evaluations were made on different rows, so they can't be paired.",
    )
    differences = {}
    for name, ours in evaluation.by_row.items():
        theirs = baseline.by_row.get(name)
        if theirs is not None and (ours.weights * theirs.weights).any():
            difference = paired_difference(ours, theirs)
            differences[f"difference/{name}"] = difference.mean
            differences[f"difference/{name}_low"] = difference.low
            differences[f"difference/{name}_high"] = difference.high
    require(differences, "The two evaluations have no row with the same kind of score.")

    metrics = evaluation.metrics | _as_baseline(baseline.metrics) | differences
    baseline_records = {_place(record): record for record in baseline.records}
    records = [
        record | _as_baseline(baseline_records.get(_place(record), {}))
        for record in evaluation.records
    ]
    return Evaluation(metrics, records, evaluation.by_row, evaluation.rows_digest)


def paired_difference(ours: RowValues, theirs: RowValues) -> Difference:
    """Returns the difference of two weighted means over the same rows, with its 95% interval.

    Where every row has a difference of its own, as with a loss, this is Student's paired interval.
    Scores that often tie, as 0 and 1 do, may show few disagreements or none, and Student's
    interval would then be far too narrow. They get two made-up rows, in which each model in turn
    wins by the scores' whole range. For scores of 0 or 1, that is the interval of Bonett and Price
    (2012, "Adjusted Wald confidence interval for a difference of binomial proportions based on
    paired data").
    """
    is_paired = (ours.weights > 0) & (theirs.weights > 0)
    ours = RowValues(ours.values[is_paired], ours.weights[is_paired])
    theirs = RowValues(theirs.values[is_paired], theirs.weights[is_paired])
    differences = _contributions(ours) - _contributions(theirs)
    mean = float(differences.mean())
    count = len(differences)

    scores = np.concatenate([ours.values, theirs.values])
    has_ties = (ours.values == theirs.values).any() or np.isin(scores, (0, 1)).all()
    if not has_ties and not np.allclose(differences, mean, rtol=1e-9, atol=0):
        standard_error = differences.std(ddof=1) / math.sqrt(count)
        radius = float(special.stdtrit(count - 1, UPPER_QUANTILE) * standard_error)
        return Difference(mean, mean - radius, mean + radius)

    are_shares = scores.min() >= 0 and scores.max() <= 1
    score_range = 1.0 if are_shares else float(np.ptp(scores)) or 1.0
    padded = np.append(differences, [-score_range, score_range])
    center = float(padded.mean())
    radius = float(special.ndtri(UPPER_QUANTILE) * padded.std() / math.sqrt(len(padded)))
    limit = 1.0 if are_shares else math.inf
    return Difference(mean, max(center - radius, -limit), min(center + radius, limit))


def _contributions(rows: RowValues) -> Float[np.ndarray, " rows"]:
    """Returns values whose plain mean is the weighted mean, and varies as that does.

    This is the delta method for a ratio of sums. With equal weights, they are the rows' values.
    """
    mean = np.average(rows.values, weights=rows.weights)
    return mean + (rows.values - mean) * rows.weights / rows.weights.mean()


def _place(record: Record) -> tuple[int, int | None]:
    return record["row"], record.get("sample")


def _as_baseline(fields: Record) -> Record:
    return {
        f"baseline/{name}": value for name, value in fields.items() if name not in FIELDS_OF_THE_ROW
    }
