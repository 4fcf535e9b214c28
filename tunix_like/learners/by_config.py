"""GRPO, PPO, and the other algorithms that differ from `RLLearner` only in their config."""

from typing import ClassVar

from tunix_like.config import rl
from tunix_like.learners.rl import RLLearner


class GRPOLearner(RLLearner):
    """A completion's advantage is its reward, standardised among those of the same prompt."""

    config_class: ClassVar[type[rl.GRPOConfig]] = rl.GRPOConfig


class DrGRPOLearner(GRPOLearner):
    """GRPO that divides neither by the group's standard deviation nor by a completion's length."""

    config_class = rl.DrGRPOConfig


class GSPOLearner(GRPOLearner):
    """GRPO that clips one probability ratio for each completion."""

    config_class = rl.GSPOConfig


class CISPOLearner(GRPOLearner):
    """GRPO with a capped weight on each token in place of clipping."""

    config_class = rl.CISPOConfig


class RLOOLearner(GRPOLearner):
    """REINFORCE whose baseline is the mean reward of the prompt's other completions."""

    config_class = rl.RLOOConfig


class REINFORCELearner(RLLearner):
    """A completion's log-prob is raised in proportion to its reward, less a baseline."""

    config_class = rl.REINFORCEConfig


class PPOLearner(RLLearner):
    """Credit goes to single tokens, by GAE. The estimator "gae" is what gives it a critic."""

    config_class = rl.PPOConfig
