"""Settings of the training loop, which every learner shares."""

import json
import os
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import UserError, require

Schedule = Literal["constant", "linear", "cosine"]
PATHS = ("output_dir", "checkpoint_dir", "branch_from")
# An Optax optimizer that the user has made reads none of these.
OPTIMIZER_SETTINGS = (
    "learning_rate",
    "weight_decay",
    "max_grad_norm",
    "optimizer_options",
)


@dataclass(slots=True, kw_only=True)
class TrainingConfig:
    """How long to train, with what optimizer, and where the results go.

    SFT, the preference methods, reward models and distillation choose the batch size, the epochs,
    the warm-up and the schedule from the size of the data, unless you give them. RL takes batches
    of 32 for one epoch, at a constant rate.

    Args:
        output_dir: The run writes its metrics, samples and trained model to this folder, which
            may be a gs:// path. Without one, nothing is written.
        checkpoint_dir: Checkpoints go to this folder or gs:// path. The default is `checkpoints`
            in the run's folder.
        checkpoint_every: A checkpoint is saved after this many steps. By default there is one
            every five minutes, and one at the end.
        keep_checkpoints: This many of the latest checkpoints stay, and 0 keeps all. The default
            is 2, or what the run had before.
        branch_from: Begin this run at a checkpoint of another one, such as out/checkpoints/300,
            with its step, its optimizer's state and its place in the data. Settings may differ.
        allow_changes: Go on from a checkpoint although the settings, code or rows that it learned
            from have changed.
        max_steps: Train for this many steps. Without it, `num_epochs` decides.
        num_epochs: Make this many passes over the data, if `max_steps` is not given.
        batch_size: One step takes this many rows of the data, over all devices.
        learning_rate: The rate peaks at this value. The default suits the learner.
        schedule: After the warm-up, the rate stays constant or falls to zero in this way.
        warmup_steps: The rate rises to its peak over this many steps.
        warmup_ratio: The rate rises to its peak over this share of the steps.
        weight_decay: The optimizer decays the matrices, and no other weights, by this factor.
        max_grad_norm: The gradient is scaled down to this norm. 0 turns that off.
        trainable: Train only the weights whose names hold this pattern, or one of a list, such as
            mlp or 'layers.2[0-7]'. A leading ! freezes them instead. In Python it may be any NNX
            filter. The default is LoRA's adapters if there are any, and else all weights.
        expert_balance: Add this multiple of the loss that spreads tokens over experts. It costs a
            forward pass.
        optimizer: Name one of Optax's optimizers, such as muon, adafactor or lion, in place of
            adamw. In Python it may also be an optimizer that you made, which is used as it is.
        optimizer_options: Pass these keyword arguments to the named optimizer, as in {"b2": 0.95}.
        seed: This number decides the order of the data, and every sample.
        shuffle: Visit the rows in a new order in each epoch.
        eval_every: Evaluate on the held-out rows after this many steps. They are always evaluated
            before and after training.
        keep_best: Keep the model with the best evaluation, in the run's `best` folder.
        patience: Stop after this many evaluations in a row that don't improve on the best.
        best_metric: `keep_best` and `patience` go by this metric: by default `reward`, or else
            `loss`. For any but those and `accuracy`, give +NAME if higher is better, or -NAME.
        micro_batch_tokens: One device works on at most this many tokens at once, and gradients
            are accumulated. The default fits its memory.
        recompute: Recompute each layer in the backward pass, to save memory (gradient
            checkpointing). By default that is done only when it is needed.
        max_skipped_steps: Stop after this many updates in a row were skipped for a gradient that
            was not finite.
        progress: Show a progress bar and advice.
        profile: Profile a few steps. The summary is printed, and the trace goes to the run's
            folder.
        wandb_project: Also log the metrics to this Weights & Biases project.
        push_to_hub: Upload the trained model to this repository on the Hugging Face Hub, such as
            you/my-model. It is private.
        hub_public: Upload to a public repository.
    """

    output_dir: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_every: int | None = None
    keep_checkpoints: int | None = None
    branch_from: str | None = None
    allow_changes: bool = False
    max_steps: int | None = None
    num_epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    schedule: Schedule | None = None
    warmup_steps: int | None = None
    warmup_ratio: float | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    trainable: str | list[str] | Any = None
    expert_balance: float = 0.0
    optimizer: str | Any = None
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    shuffle: bool = True
    eval_every: int | None = None
    keep_best: bool = False
    patience: int | None = None
    best_metric: str | None = None
    micro_batch_tokens: int | None = None
    recompute: bool | None = None
    max_skipped_steps: int = 5
    progress: bool = True
    profile: bool = False
    wandb_project: str | None = None
    push_to_hub: str | None = None
    hub_public: bool = False

    def __post_init__(self) -> None:
        for name in PATHS:
            if path := getattr(self, name):
                setattr(self, name, os.fspath(path))
        self.check()

    def check(self) -> None:
        """Refuses values out of range, and settings that would have no effect."""
        checks.at_least(self, 1, "max_steps", "num_epochs", "batch_size", "micro_batch_tokens")
        checks.at_least(self, 1, "eval_every", "checkpoint_every", "patience", "max_skipped_steps")
        checks.at_least(self, 0, "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm")
        checks.at_least(self, 0, "seed", "expert_balance", "keep_checkpoints")
        if self.schedule is not None:
            checks.one_of(self, "schedule", get_args(Schedule))
        if self.warmup_ratio is not None:
            checks.share(self, "warmup_ratio")
            require(
                self.warmup_steps is None,
                "Give warmup_steps or warmup_ratio, and not both. To unset one, give it as null.",
            )

        if not self.saves:
            names = ["checkpoint_every", "keep_checkpoints", "branch_from", "allow_changes"]
            for name in names:
                require(
                    getattr(self, name) is None or getattr(self, name) is False,
                    f"{name} needs an output_dir or a checkpoint_dir.",
                )
        if self.hub_public:
            require(self.push_to_hub, "hub_public needs push_to_hub.")
        for name in ("keep_best", "profile", "push_to_hub"):
            if getattr(self, name):
                require(self.output_dir, f"{name} needs an output_dir to write to.")
        if self.patience:
            require(self.eval_every, "patience counts evaluations, so it needs eval_every.")
        if self.best_metric:
            require(self.keep_best or self.patience, "best_metric needs keep_best or patience.")
        for name in PATHS:
            path = str(getattr(self, name))
            require(
                path.startswith("gs://") or not ("://" in path or path.startswith("gs:")),
                f"{name} must be a folder or a gs:// path, but is {path}.",
            )
        self._check_optimizer()

    def _check_optimizer(self) -> None:
        if self.has_own_optimizer:
            reason = "beside an optimizer that you made. Put it in the optimizer itself"
            checks.unread(self, OPTIMIZER_SETTINGS, reason)
            has_schedule = self.schedule not in (None, "constant")
            require(
                not (has_schedule or self.warmup_steps or self.warmup_ratio),
                f"A schedule or a warm-up would have no effect {reason}.",
            )
        try:
            json.dumps(self.optimizer_options)
        except TypeError as error:
            raise UserError(
                "optimizer_options takes only what JSON can hold, such as 'bfloat16' for a type. "
                "For anything else, make the optimizer yourself."
            ) from error

    @property
    def has_own_optimizer(self) -> bool:
        """Whether `optimizer` is an object, which brings its own rate, and not a name."""
        return not isinstance(self.optimizer, str | None)

    @property
    def saves(self) -> bool:
        """Whether a run with these settings writes checkpoints."""
        return bool(self.output_dir or self.checkpoint_dir)
