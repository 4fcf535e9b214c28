"""The table of commands: the settings that each takes, and what runs it. Reading it imports no JAX."""

from dataclasses import dataclass

from tunix_like.config import inputs, rl
from tunix_like.config.rollout import RolloutConfig
from tunix_like.config.training import TrainingConfig


@dataclass(frozen=True)
class Command:
    summary: str
    action: str  # a function in `cli.actions`
    settings: tuple[type, ...]  # dataclasses, whose fields are the flags
    learner: str | None = None  # a public name of the package


def _rl(summary: str, learner: str, config: type) -> Command:
    settings = (inputs.ModelArguments, inputs.TrainingData, inputs.RLArguments, config, RolloutConfig, TrainingConfig)
    return Command(summary, "train_rl", settings, learner)


COMMANDS = {
    "grpo": _rl("Train on rewards with GRPO.", "GRPOLearner", rl.GRPOConfig),
    "generate": Command(
        "Sample completions.", "generate", (inputs.ModelArguments, inputs.GenerateArguments, RolloutConfig)
    ),
}
