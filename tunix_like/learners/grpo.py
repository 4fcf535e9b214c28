"""GRPO."""

from tunix_like.config.rl import GRPOConfig
from tunix_like.learners.rl import RLLearner


class GRPOLearner(RLLearner):
    """Each completion's advantage is its reward, standardised among the completions of the same prompt."""

    config_class = GRPOConfig
