"""The flags that say how a model is scored."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(slots=True, kw_only=True)
class RewardArguments:
    """Choose how completions are scored.

    Args:
        reward: Name a registered reward, or your own function as file.py:function. Repeat the flag
            for several rewards.
        reward_options: Pass keyword arguments to rewards by their names, as in
            {"format": {"pattern": "[0-9]+"}}.
        reward_timeout: Limit the seconds that a reward function may take for one completion.
            Functions that could hang then run in worker processes.
        reward_model: Give the hub id or folder of a sequence classifier with one label. Its score
            is one more reward, which comes after those of --reward.
    """

    reward: list[str] | str = field(default_factory=list)
    reward_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    reward_timeout: float | None = None
    reward_model: str | None = None


@dataclass(slots=True, kw_only=True)
class EvalArguments:
    """Choose what to measure. A training command's flags work too, as in --config out/config.yaml.

    With a reward, answers are sampled and scored. Without one, the loss on the rows is measured.

    Args:
        output: Name a new file for each row's prompt, answer, gold and scores, or its loss. It is
            JSON Lines, or CSV if the name ends in .csv.
        compare_to: Measure this second model on the same rows, and report the difference with a
            paired 95% interval.
        method: Measure the loss of this training command, with its flags, such as --reference or
            --beta. The default is the one that the other flags belong to, or else sft.
        reward_weights: Multiply each reward's score by its weight in this list.
        reward_manager: Name the registered manager that combines the scores.
        num_samples: Set how many completions are sampled and scored for each row.
        pass_at: List the values of k for which to report pass@k. The default is 1 and num_samples.
        max_length: When measuring the loss, drop and count the rows that have more tokens than
            this.
        seed: Change this seed to draw different samples.
    """

    output: str | None = None
    compare_to: str | None = None
    method: Literal["sft", "dpo", "ipo", "orpo", "simpo", "kto", "reward", "distill"] | None = None
    reward_weights: list[float] | None = None
    reward_manager: str = "sequence-level"
    num_samples: int = 1
    pass_at: list[int] = field(default_factory=list)
    max_length: int | None = None
    seed: int = 0
