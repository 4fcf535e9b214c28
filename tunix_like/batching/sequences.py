"""A batch of token sequences, with the tokens in them that are to be scored."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from tunix_like.data.chat.examples import Example
from tunix_like.shapes import pad


@dataclass(frozen=True, eq=False)
class Sequences:
    """Token ids, and a mask of the targets: the tokens whose log-probs are wanted.

    Whatever follows a sequence's last target is ignored. Sequences with one group id are expected
    to share a prefix, and are kept in one micro-batch where memory allows.
    """

    token_ids: Int[np.ndarray, "b t"]
    mask: Bool[np.ndarray, "b t"]
    group_ids: Int[np.ndarray, " b"]

    @classmethod
    def of(cls, groups: Sequence[Sequence[Example]]) -> "Sequences":
        examples = [example for group in groups for example in group]
        return cls(
            token_ids=pad([example.ids for example in examples], np.int32),
            mask=pad([example.trained for example in examples], bool),
            group_ids=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Sequences"]) -> "Sequences":
        """Puts batches one below another, padded to the width of the widest."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            token_ids=pad([ids for batch in batches for ids in batch.token_ids], np.int32),
            mask=pad([mask for batch in batches for mask in batch.mask], bool),
            group_ids=np.concatenate([batch.group_ids for batch in batches]),
        )

    def has_same_targets(self, other: "Sequences") -> bool:
        """Returns whether a plan or the scores of one serve for the other."""
        same_ids = np.array_equal(self.token_ids, other.token_ids)
        return same_ids and np.array_equal(self.mask, other.mask)

    @functools.cached_property
    def last_target(self) -> Int[np.ndarray, " b"]:
        """The position of each sequence's last target, and so the length of its context."""
        return self.mask.shape[1] - 1 - self.mask[:, ::-1].argmax(1)

    @property
    def context_lengths(self) -> Int[np.ndarray, " scored"]:
        """The length of the context of each sequence that has a target."""
        return self.last_target[self.mask.any(1)]

    def context(self, index: int) -> Int[np.ndarray, " length"]:
        """Returns the tokens that the model must see: all before the sequence's last target."""
        return self.token_ids[index, : self.last_target[index]]
