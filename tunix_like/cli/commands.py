"""The table of commands, with the settings that each takes and the function that runs it.

This module imports no JAX, so that `--help` is quick. It therefore refers to functions by name.
A training command's learner is the one that its config class names.
"""

from dataclasses import dataclass

from tunix_like.config import inputs, rl, supervised
from tunix_like.config.rollout import HeldOutAnswers, RolloutConfig
from tunix_like.config.training import TrainingConfig


@dataclass(frozen=True)
class Command:
    """One subcommand of `tunix-like`.

    Attributes:
        summary: Its line in `--help`.
        action: The name of the function in `cli.actions` that runs it.
        settings: The dataclasses whose fields are its flags.
        positional: The name of a field that is given as positional arguments, and not as a flag.
    """

    summary: str
    action: str
    settings: tuple[type, ...]
    positional: str | None = None


def _model_command(summary: str, action: str, *settings: type) -> Command:
    """Returns a command that loads a model and does not train it."""
    return Command(summary, action, (inputs.ModelArguments, *settings, inputs.ProfileArguments))


def _training_command(summary: str, *settings: type) -> Command:
    all_settings = (
        inputs.ModelArguments,
        inputs.TrainingData,
        *settings,
        TrainingConfig,
        inputs.DryRunArguments,
    )
    return Command(summary, "train", all_settings)


def _rl_command(summary: str, algo_config: type, *extra_settings: type) -> Command:
    return _training_command(
        summary,
        algo_config,
        inputs.RewardArguments,
        inputs.ReferenceArguments,
        *extra_settings,
        inputs.ClusterArguments,
        RolloutConfig,
    )


COMMANDS = {
    "sft": _training_command(
        "Fine-tune on text, answers or conversations.",
        supervised.SFTConfig,
        inputs.RewardArguments,
        HeldOutAnswers,
    ),
    "dpo": _training_command(
        "Learn from pairs with DPO.", supervised.DPOConfig, inputs.ReferenceArguments
    ),
    "ipo": _training_command(
        "Learn from pairs with IPO.", supervised.IPOConfig, inputs.ReferenceArguments
    ),
    "orpo": _training_command("Learn from pairs with ORPO.", supervised.ORPOConfig),
    "simpo": _training_command("Learn from pairs with SimPO.", supervised.SimPOConfig),
    "kto": _training_command(
        "Learn from good and bad answers.",
        supervised.KTOConfig,
        inputs.ReferenceArguments,
    ),
    "reward": _training_command("Train a reward model on pairs.", supervised.RewardConfig),
    "distill": _training_command(
        "Learn from a teacher.",
        supervised.DistillConfig,
        inputs.TeacherArguments,
        RolloutConfig,
    ),
    "grpo": _rl_command("Train on rewards with GRPO.", rl.GRPOConfig),
    "dapo": _rl_command("GRPO with dynamic sampling and clip-higher.", rl.DAPOConfig),
    "drgrpo": _rl_command("GRPO without its length and spread biases.", rl.DrGRPOConfig),
    "gspo": _rl_command("GRPO with one ratio a completion.", rl.GSPOConfig),
    "gspo-token": _rl_command("GSPO with a gradient for each token.", rl.GSPOTokenConfig),
    "cispo": _rl_command("GRPO with a capped weight in place of clipping.", rl.CISPOConfig),
    "rloo": _rl_command("REINFORCE with a leave-one-out baseline.", rl.RLOOConfig),
    "reinforce": _rl_command("Train on rewards with REINFORCE.", rl.REINFORCEConfig),
    "ppo": _rl_command(
        "Train on rewards with PPO and a critic.",
        rl.PPOConfig,
        inputs.CriticArguments,
    ),
    "online-dpo": _rl_command("DPO on the best and worst samples.", rl.OnlineDPOConfig),
    "online-ipo": _rl_command("IPO on the best and worst samples.", rl.OnlineIPOConfig),
    "online-simpo": _rl_command("SimPO on the best and worst samples.", rl.OnlineSimPOConfig),
    "generate": _model_command(
        "Sample completions.", "generate", inputs.GenerateArguments, RolloutConfig
    ),
    "eval": _model_command(
        "Measure a model's loss or rewards, or compare two models.",
        "evaluate",
        inputs.TrainingData,
        inputs.RewardArguments,
        inputs.EvalArguments,
        RolloutConfig,
    ),
    "export": _model_command(
        "Merge an adapter, or change the weights' type.", "export", inputs.ExportArguments
    ),
    "check": Command("Test this machine's devices and kernels, for a bug report.", "check", ()),
    "report": Command(
        "Write a page that shows or compares runs.",
        "report",
        (inputs.ReportArguments,),
        positional="runs",
    ),
    "inspect": Command(
        "Show rows as the model will see them.",
        "inspect",
        (inputs.InspectArguments, inputs.DataArguments, supervised.SupervisedConfig),
    ),
}
