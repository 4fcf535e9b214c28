"""Supervised fine-tuning."""

from tunix_like.batching.trie import Sequences
from tunix_like.config.supervised import SFTConfig
from tunix_like.data.chat.examples import Example
from tunix_like.data.rows import LocatedRow
from tunix_like.learners.supervised import SupervisedLearner
from tunix_like.objectives import reduce
from tunix_like.rl.batch import Array
from tunix_like.training.readouts import Outputs


class SFTLearner(SupervisedLearner):
    """The mean cross-entropy of the trained tokens: the assistant's turns, a completion, or all of a plain text."""

    name = method = "sft"
    config_class = SFTConfig
    default_learning_rate = 2e-5

    def _encode(self, row: LocatedRow) -> tuple[list[Example], list]:
        return self.examples.supervised(row), []

    def _weight(self, sequences: Sequences) -> float:
        return sequences.mask.sum()

    def _loss(self, outputs: Outputs, arrays: dict[str, Array]) -> tuple[Array, dict]:
        return -reduce.token_mean(outputs["log_probs"], arrays["mask"]), {}
