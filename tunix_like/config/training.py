"""Settings of the training loop, which every learner shares."""

import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tunix_like.config import checks
from tunix_like.errors import require

Schedule = Literal["constant", "linear", "cosine"]


@dataclass(slots=True, kw_only=True)
class TrainingConfig:
    """How long to train, with what optimizer, and where the results go.

    Args:
        output_dir: The run's folder, for metrics, samples and the trained model. Without one, nothing is written.
        checkpoint_dir: A folder or gs:// path for checkpoints. The default is `checkpoints` in the run's folder.
        checkpoint_every: Steps between checkpoints. By default there is one every five minutes, and one at the end.
        allow_changes: Whether to go on from a checkpoint although settings, code or rows that it learned from differ.
        max_steps: Steps to train for. Without it, `num_epochs` decides.
        num_epochs: Passes over the data, when `max_steps` is not given.
        batch_size: Data rows in one step, over all devices.
        learning_rate: AdamW's peak rate. The default suits the learner.
        schedule: How the rate falls to zero after the warm-up.
        warmup_steps: Steps over which the rate rises to its peak.
        weight_decay: AdamW's decay, applied to matrices only.
        max_grad_norm: AdamW's gradient is scaled down to this norm. 0 is off.
        expert_balance: Weight of the loss that spreads tokens over experts. It costs a forward pass.
        optimizer: Any Optax optimizer, used as it is in place of AdamW and its settings.
        seed: Decides the order of the data and every sample.
        shuffle: Whether each epoch visits the rows in a new order.
        eval_every: Steps between evaluations. Held-out rows are always evaluated before and after training.
        keep_best: Whether the model with the best evaluation is kept, in the run's `best` folder.
        patience: Stop after this many evaluations in a row that don't improve on the best.
        best_metric: What those two go by: by default `reward`, or else `loss`. Other than for those
            and `accuracy`, give +NAME if higher is better, or -NAME if lower is.
        micro_batch_tokens: The most tokens that one device works on at once. The default fits its memory.
        recompute: Whether the backward pass recomputes each layer, to save memory. By default, only when needed.
        max_skipped_steps: Stop after this many updates in a row were skipped for a non-finite gradient.
        progress: Whether to show a progress bar and advice.
        profile: Whether to profile a few steps. The summary is printed, and the trace goes to the run's folder.
        wandb_project: Also log the metrics to this Weights & Biases project.
    """

    output_dir: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_every: int | None = None
    allow_changes: bool = False
    max_steps: int | None = None
    num_epochs: int = 1
    batch_size: int = 32
    learning_rate: float | None = None
    schedule: Schedule = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    expert_balance: float = 0.0
    optimizer: Any = None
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

    def __post_init__(self) -> None:
        self.output_dir, self.checkpoint_dir = (
            x and os.fspath(x) for x in (self.output_dir, self.checkpoint_dir)
        )
        self.check()

    def check(self) -> None:
        """Refuses values out of range, and settings that would have no effect."""
        saves = self.output_dir or self.checkpoint_dir
        for name in ("checkpoint_every", "allow_changes"):
            require(
                saves or not getattr(self, name), f"{name} needs an output_dir or a checkpoint_dir."
            )
        checks.at_least(self, 1, "max_steps", "num_epochs", "batch_size", "eval_every")
        checks.at_least(
            self, 1, "micro_batch_tokens", "max_skipped_steps", "checkpoint_every", "patience"
        )
        for name in ("keep_best", "profile"):
            require(
                self.output_dir or not getattr(self, name),
                f"{name} needs an output_dir to write to.",
            )
        require(
            self.eval_every or not self.patience,
            "patience counts evaluations, so it needs eval_every.",
        )
        require(
            self.keep_best or self.patience or not self.best_metric,
            "best_metric needs keep_best or patience.",
        )
        require(
            "://" not in str(self.output_dir),
            "output_dir must be a folder. Checkpoints alone can go to gs://, with checkpoint_dir.",
        )
        checks.at_least(
            self,
            0,
            "learning_rate",
            "warmup_steps",
            "weight_decay",
            "max_grad_norm",
            "seed",
            "expert_balance",
        )
        checks.one_of(self, "schedule", get_args(Schedule))
        adamw = (
            self.learning_rate,
            self.schedule,
            self.warmup_steps,
            self.weight_decay,
            self.max_grad_norm,
        )
        require(
            self.optimizer is None or adamw == (None, "constant", 0, 0.0, 1.0),
            "An `optimizer` replaces learning_rate, schedule, warmup_steps, weight_decay and max_grad_norm. "
            "Put those in the optimizer itself.",
        )
