"""Tells the user, once, when the metrics show that a run is going nowhere."""

import collections
import statistics
from typing import Any, NamedTuple

from tunix_like.metrics import Metrics
from tunix_like.runs.callbacks import Callback, Say


class Sign(NamedTuple):
    metric: str
    above: float
    steps: int  # it is judged by its median over this many
    advice: str


SIGNS = [
    Sign(
        "equal_reward_share",
        0.95,
        5,
        "{:.0%} of the groups have equal rewards, and teach nothing. Check the reward function on samples.jsonl. "
        "If all answers are wrong, use easier prompts, partial credit or SFT first. If all are right, use harder ones.",
    ),
    Sign(
        "truncated_share",
        0.5,
        20,
        "{:.0%} of the completions are cut off by the token limit. Raise max_tokens_to_generate, or ask for shorter "
        'answers. A thinking model has chat_template_kwargs={{"enable_thinking": false}}.',
    ),
    Sign(
        "kl",
        1.0,
        3,
        "The KL from the reference has reached {:.2g} a token. Lower learning_rate, or raise beta.",
    ),
    Sign(
        "sampler_gap",
        0.1,
        3,
        "The sampler's log-probs are {:.2g} a token away from the trainer's. Lower max_staleness or learning_rate, "
        'or use compute_dtype="float32".',
    ),
]


class Advisor(Callback):
    def __init__(self, say: Say) -> None:
        self._say = say
        self._recent = {sign: collections.deque[float](maxlen=sign.steps) for sign in SIGNS}

    def on_step(self, learner: Any, metrics: Metrics) -> None:
        for sign, values in list(self._recent.items()):
            if sign.metric in metrics:
                values.append(metrics[sign.metric])
                if (
                    len(values) == sign.steps
                    and (middle := statistics.median_low(values)) > sign.above
                ):
                    self._say(f"Advice: {sign.advice.format(middle)}")
                    del self._recent[sign]
