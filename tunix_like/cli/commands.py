"""The table of commands: the settings that each takes, and what runs it. Reading it imports no JAX."""

from dataclasses import dataclass

from tunix_like.config import inputs, rl, supervised
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig


@dataclass(frozen=True)
class Command:
    summary: str
    action: str  # a function in `cli.actions`
    settings: tuple[type, ...]  # dataclasses, whose fields are the flags
    learner: str | None = None  # a public name of the package
    listed: str | None = None  # a field that is given as plain arguments


def _using_model(summary: str, action: str, *settings: type) -> Command:
    return Command(summary, action, (inputs.ModelArguments, *settings, inputs.ProfileArguments))


def _training(summary: str, learner: str, *settings: type) -> Command:
    flags = (
        inputs.ModelArguments,
        inputs.TrainingData,
        *settings,
        TrainingConfig,
        inputs.DryRunArguments,
    )
    return Command(summary, "train", flags, learner)


def _rl(summary: str, learner: str, config: type, *more: type) -> Command:
    return _training(
        summary,
        learner,
        config,
        inputs.RewardArguments,
        inputs.ReferenceArguments,
        *more,
        inputs.ClusterArguments,
        RolloutConfig,
    )


COMMANDS = {
    "sft": _training(
        "Fine-tune on text, answers or conversations.", "SFTLearner", supervised.SFTConfig
    ),
    "dpo": _training(
        "Learn from pairs with DPO.", "DPOLearner", supervised.DPOConfig, inputs.ReferenceArguments
    ),
    "ipo": _training(
        "Learn from pairs with IPO.", "DPOLearner", supervised.IPOConfig, inputs.ReferenceArguments
    ),
    "orpo": _training("Learn from pairs with ORPO.", "DPOLearner", supervised.ORPOConfig),
    "simpo": _training("Learn from pairs with SimPO.", "DPOLearner", supervised.SimPOConfig),
    "kto": _training(
        "Learn from good and bad answers.",
        "KTOLearner",
        supervised.KTOConfig,
        inputs.ReferenceArguments,
    ),
    "reward": _training("Train a reward model on pairs.", "RewardLearner", supervised.RewardConfig),
    "distill": _training(
        "Learn from a teacher.",
        "DistillLearner",
        supervised.DistillConfig,
        inputs.TeacherArguments,
        RolloutConfig,
    ),
    "grpo": _rl("Train on rewards with GRPO.", "GRPOLearner", rl.GRPOConfig),
    "dapo": _rl("GRPO with dynamic sampling and clip-higher.", "DAPOLearner", rl.DAPOConfig),
    "drgrpo": _rl("GRPO without its length and spread biases.", "DrGRPOLearner", rl.DrGRPOConfig),
    "gspo": _rl("GRPO with one ratio a completion.", "GSPOLearner", rl.GSPOConfig),
    "gspo-token": _rl("GSPO with a gradient for each token.", "GSPOLearner", rl.GSPOTokenConfig),
    "cispo": _rl("GRPO with a capped weight in place of clipping.", "CISPOLearner", rl.CISPOConfig),
    "rloo": _rl("REINFORCE with a leave-one-out baseline.", "RLOOLearner", rl.RLOOConfig),
    "reinforce": _rl("Train on rewards with REINFORCE.", "REINFORCELearner", rl.REINFORCEConfig),
    "ppo": _rl(
        "Train on rewards with PPO and a critic.",
        "PPOLearner",
        rl.PPOConfig,
        inputs.CriticArguments,
    ),
    "online-dpo": _rl("DPO on the best and worst samples.", "OnlineDPOLearner", rl.OnlineDPOConfig),
    "online-ipo": _rl("IPO on the best and worst samples.", "OnlineDPOLearner", rl.OnlineIPOConfig),
    "online-simpo": _rl(
        "SimPO on the best and worst samples.", "OnlineDPOLearner", rl.OnlineSimPOConfig
    ),
    "generate": _using_model(
        "Sample completions.", "generate", inputs.GenerateArguments, RolloutConfig
    ),
    "eval": _using_model(
        "Measure a model's loss or rewards.",
        "evaluate",
        *(inputs.DataArguments, inputs.RewardArguments, inputs.EvalArguments, RolloutConfig),
    ),
    "export": _using_model(
        "Merge an adapter, or change the weights' type.", "export", inputs.ExportArguments
    ),
    "check": Command("Test this machine's devices and kernels, for a bug report.", "check", ()),
    "report": Command(
        "Write a page that shows or compares runs.",
        "report",
        (inputs.ReportArguments,),
        listed="runs",
    ),
    "inspect": Command(
        "Show rows as the model will see them.",
        "inspect",
        (inputs.InspectArguments, inputs.DataArguments, supervised.SFTConfig),
    ),
}
