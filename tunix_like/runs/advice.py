"""Watches the metrics for signs that a run is going nowhere, and tells the user what to try."""

import collections
import math
import statistics
from typing import NamedTuple

from tunix_like.metrics import Metrics
from tunix_like.runs.callbacks import Callback, Learner, Say
from tunix_like.runs.run_log import RunLog

# A loss counts as having moved if it has changed by this share of itself.
NOTABLE_CHANGE = 0.05
# Near zero that is easily met, so a fall must also be this share of all that the run has gained.
SLIGHT_SHARE_OF_GAIN = 0.01
# The training loss must also have moved by this many standard errors.
STANDARD_ERRORS = 2


class Symptom(NamedTuple):
    """The median of `metric` over the last `window` steps is above `threshold`."""

    metric: str
    threshold: float
    window: int
    advice: str  # a format string, which is given the median


SYMPTOMS = [
    Symptom(
        metric="equal_reward_share",
        threshold=0.95,
        window=5,
        advice=(
            "{:.0%} of the groups have equal rewards, and teach nothing. "
            "Check the reward function on samples.jsonl. "
            "If all answers are wrong, use easier prompts, partial credit or SFT first. "
            "If all are right, use harder ones."
        ),
    ),
    Symptom(
        metric="truncated_share",
        threshold=0.5,
        window=20,
        advice=(
            "{:.0%} of the completions are cut off by the token limit. "
            "Raise max_tokens_to_generate, or ask for shorter answers. "
            'A thinking model has chat_template_kwargs={{"enable_thinking": false}}.'
        ),
    ),
    Symptom(
        metric="kl",
        threshold=1.0,
        window=3,
        advice=(
            "The KL from the reference has reached {:.2g} a token. "
            "Lower learning_rate, or raise beta."
        ),
    ),
    Symptom(
        metric="sampler_gap",
        threshold=0.1,
        window=3,
        advice=(
            "The sampler's log-probs are {:.2g} a token away from the trainer's. "
            'Lower max_staleness or learning_rate, or use compute_dtype="float32".'
        ),
    ),
]


class Advisor(Callback):
    """Gives the advice for each symptom once, when the symptom first shows."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._recent_values = {
            symptom: collections.deque[float](maxlen=symptom.window) for symptom in SYMPTOMS
        }

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        for symptom, values in list(self._recent_values.items()):
            if symptom.metric not in metrics:
                continue
            values.append(metrics[symptom.metric])
            if len(values) < symptom.window:
                continue
            median = statistics.median_low(values)
            if median > symptom.threshold:
                self._say(f"Advice: {symptom.advice.format(median)}")
                del self._recent_values[symptom]


class LossTrend(Callback):
    """Says at the end of a run whether it seems to have been too long or too short."""

    def __init__(self, say: Say, log: RunLog | None, keeps_best: bool) -> None:
        self._say = say
        self._keeps_best = keeps_best
        self._has_trained = False
        self._losses = log.values("metrics.jsonl", "loss") if log else {}
        self._held_out_losses = log.values("eval.jsonl", "eval/loss") if log else {}

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        self._has_trained = True
        if math.isfinite(metrics.get("loss", math.nan)):
            self._losses[learner.steps_done] = metrics["loss"]

    def on_evaluation(self, learner: Learner, metrics: Metrics) -> None:
        if math.isfinite(metrics.get("eval/loss", math.nan)):
            self._held_out_losses[learner.steps_done] = metrics["eval/loss"]

    def on_end(self, learner: Learner) -> None:
        verdict = loss_verdict(list(self._losses.values()), self._held_out_losses, self._keeps_best)
        if verdict and self._has_trained:
            self._say(f"Advice: {verdict}")


def loss_verdict(
    losses: list[float], held_out: dict[int, float], keeps_best: bool = False
) -> str | None:
    """Returns advice on the run's length, from each step's loss and the held-out loss by step."""
    longer = "Training for longer, with a higher num_epochs or max_steps, should give more."
    if held_out:
        best_step = min(held_out, key=lambda step: held_out[step])
        *earlier, last = held_out.values()
        if _is_notably_lower(held_out[best_step], last):
            remedy = "Next time, train for fewer steps, or with keep_best."
            if not best_step:
                remedy = "Check the data, or lower learning_rate."
            elif keeps_best:
                remedy = "The run's best model is likely better than its last."
            return (
                f"The held-out loss rose, from {held_out[best_step]:.4g} at step {best_step} "
                f"to {last:.4g}. {remedy}"
            )
        # Over several epochs the training loss falls by rote, so this is the better guide.
        if len(earlier) > 1:
            is_slight = earlier[-1] - last < SLIGHT_SHARE_OF_GAIN * (earlier[0] - last)
            if is_slight or not _is_notably_lower(last, earlier[-1]):
                return None
            return (
                f"The held-out loss was still falling, from {earlier[-1]:.4g} to {last:.4g} "
                f"between the last two evaluations. {longer}"
            )

    count = len(losses) // 3
    if count < 2:
        return None
    middle = losses[-2 * count : -count]
    end = losses[-count:]
    before = statistics.fmean(middle)
    after = statistics.fmean(end)
    error = math.sqrt((statistics.variance(middle) + statistics.variance(end)) / count)
    if not _is_notably_lower(after, before) or before - after < STANDARD_ERRORS * error:
        return None
    if len(held_out) < 2:
        longer = "Held-out rows (--eval_fraction 0.1) would show whether longer training pays."
    return (
        f"The loss was still falling, from {before:.4g} in the middle third of the run to "
        f"{after:.4g} in the last. {longer}"
    )


def _is_notably_lower(loss: float, other: float) -> bool:
    return other - loss > NOTABLE_CHANGE * abs(other)
