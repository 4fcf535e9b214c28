"""Decides whether a checkpoint holds what a command describes, so that the run may go on."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunix_like.config.training import TrainingConfig
from tunix_like.errors import UserError
from tunix_like.runs.settings import as_json

# These change how fast a job runs, when it stops or what it shows, but not what a step learns.
FREE_TO_CHANGE = {
    *("output_dir", "checkpoint_dir", "checkpoint_every", "eval_every", "allow_changes"),
    *("keep_best", "patience", "best_metric", "max_skipped_steps", "max_prompt_length"),
    *("micro_batch_tokens", "recompute", "decode_batch_size", "compute_dtype", "failed_kernels"),
    *("keep_checkpoints", "push_to_hub", "hub_public"),
    *("progress", "profile", "wandb_project", "algo_variant"),
    "model",  # It is known by its weights, wherever they lie.
    "trainable",  # It is known by the "trained weights" that it picks.
}
# The checkpoint's arrays mean nothing once one of these, or a setting of LoRA, has changed.
FIXED = (
    "learner",
    "starting weights",
    "trained weights",
    "critic",
    "trained tokens",
    "branch_from",
)
# A checkpoint that does not record one of these was made with this value.
IMPLIED: dict[str, Any] = {
    "lora.rank": None,
    "trained weights": None,
    "optimizer_options": {},
    "branch_from": None,
    "loss_fn": "cross_entropy",
    "lora.use_dora": False,
    "lora.rank_pattern": {},
    "lora.alpha_pattern": {},
    "lora.modules_to_save": [],
    "lora.ensure_weight_tying": False,
}
# These are stored as digests, whose values would tell a reader nothing.
DIGESTED = {
    "starting weights": "the starting weights are other ones",
    "trained weights": "trainable picks other weights",
    "reference": "the reference is another one",
    "teacher": "the teacher is another one",
    "critic": "the critic starts from other weights",
    "reward models": "a reward model has other weights",
    "reward options": "the options of a reward have changed",
    "chat template": "the chat template has changed",
    "tokenizer": "the tokenizer has changed",
    "model config": "the model's config.json has changed",
    "rollouts.target": "the target is another one",
    "optimizer": "the optimizer has changed",
}
LENGTH_SETTINGS = ("max_steps", "num_epochs")
CHANGES_SHOWN = 3


@dataclass(frozen=True)
class Change:
    """One way in which a job differs from that of a checkpoint."""

    name: str
    text: str

    @property
    def can_be_allowed(self) -> bool:
        return self.name not in FIXED and not self.name.startswith("lora.")


class Job:
    """All that decides what a run learns, apart from its rows.

    Args:
        settings: Values that JSON can hold, by name.
        digest_code: Returns digests of the user's code and of the values that it reads, as they
            are at the time of the call.
    """

    def __init__(
        self, settings: Mapping[str, Any], digest_code: Callable[[], dict[str, int]]
    ) -> None:
        self.settings = {
            name: value for name, value in settings.items() if name not in FREE_TO_CHANGE
        }
        self._digest_code = digest_code
        self._code = digest_code()

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint records. A value that changed during the run is left out."""
        now = self._digest_code()
        steady = {path: digest for path, digest in self._code.items() if now.get(path) == digest}
        return {"job": self.settings, "code": steady}

    def changes(self, saved: Mapping[str, Any]) -> list[Change]:
        """Returns how this job differs from the one that saved a state, in what that recorded."""
        implied = {name: value for name, value in IMPLIED.items() if name in self.settings}
        changes = []
        for name, old in (implied | saved["job"]).items():
            new = self.settings.get(name)
            if new != old and name not in FREE_TO_CHANGE and self._mattered(name, old, new, saved):
                text = DIGESTED.get(name, f"{name} was {old!r:.80} and is {new!r:.80}")
                if name in LENGTH_SETTINGS:
                    text += f", which changes the rates of the {self.settings['schedule']} schedule"
                changes.append(Change(name, text))

        for path, digest in saved.get("code", {}).items():
            root, *inner = path.split(" > ")
            if self._code.get(path) != digest and all(change.name != root for change in changes):
                place = f" ({inner[-1]})" if inner and not inner[-1].isdigit() else ""
                changes.append(
                    Change(root, f"the code or a value of the {root} has changed{place}")
                )
        return changes

    def has_decayed(self, steps: int) -> bool:
        """Returns whether that many steps had rates which tie the user to the run's length.

        A decay that the user did not ask for follows a new length, so that a run can be extended.
        """
        if "schedule" in self.settings["chosen"]:
            return False
        return self.settings["schedule"] != "constant" and steps > self.settings["warmup_steps"] + 1

    def _mattered(self, name: str, old: Any, new: Any, saved: Mapping[str, Any]) -> bool:
        """Returns whether the steps that were taken would have differed under the new value."""
        if name == "chosen":  # It lists the settings that were unset. Their values count.
            return False
        if name in LENGTH_SETTINGS:
            decides_length = name == "max_steps" or not self.settings["max_steps"]
            return decides_length and self.has_decayed(saved["step"])
        if name == "max_length" and "longest_sequence" in saved:
            longest = saved["longest_sequence"]
            is_lowered = new is not None and (old is None or new < old)
            if is_lowered:
                return longest > new
            return longest >= old or saved["dropped_rows"] > 0
        return True


def refuse(changes: list[Change], config: TrainingConfig) -> None:
    """Raises an error that says what changed and what to do, unless the user allows the changes."""
    fixed = [change for change in changes if not change.can_be_allowed]
    if not changes or (config.allow_changes and not fixed):
        return
    folders = "output_dir and checkpoint_dir" if config.checkpoint_dir else "output_dir"
    remedy = f"To start afresh, give another {folders}."
    if not fixed:
        remedy += (
            " To go on from what was learned all the same, "
            "add --allow_changes (allow_changes=True)."
        )
    elif any(change.name == "starting weights" for change in fixed):
        remedy += " To go on, load the first model again, with the compute_dtype that it had."
    place = config.checkpoint_dir or config.output_dir
    raise UserError(f"{place} holds another job: {summary(fixed or changes)}. {remedy}")


def summary(changes: list[Change]) -> str:
    texts = [change.text for change in changes[:CHANGES_SHOWN]]
    if len(changes) > CHANGES_SHOWN:
        texts.append(f"and {len(changes) - CHANGES_SHOWN} more")
    return "; ".join(texts)


def crc(value: object) -> int:
    return zlib.crc32(as_json(value).encode())
