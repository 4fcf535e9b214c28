"""GRPO, and the algorithms that differ from it only in their config."""

from tunix_like.config import rl
from tunix_like.learners.rl import RLLearner


class GRPOLearner(RLLearner):
    """Each completion's advantage is its reward, standardised among the completions of the same prompt."""

    config_class: type[rl.GRPOConfig] = rl.GRPOConfig


class DrGRPOLearner(GRPOLearner):
    config_class = rl.DrGRPOConfig


class GSPOLearner(GRPOLearner):
    config_class = rl.GSPOConfig


class CISPOLearner(GRPOLearner):
    config_class = rl.CISPOConfig


class RLOOLearner(GRPOLearner):
    config_class = rl.RLOOConfig


class REINFORCELearner(RLLearner):
    config_class = rl.REINFORCEConfig
