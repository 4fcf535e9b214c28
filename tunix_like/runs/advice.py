"""Watches the metrics for signs that a run is going nowhere, and tells the user what to try."""

import collections
import statistics
from typing import NamedTuple

from tunix_like.metrics import Metrics
from tunix_like.runs.callbacks import Callback, Learner, Say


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
