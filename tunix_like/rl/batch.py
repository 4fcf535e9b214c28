"""The arrays that advantages and losses are computed from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from tunix_like.batching.trie import Sequences
from tunix_like.rl.graph import Node
from tunix_like.shapes import pad

# NumPy on the host, and JAX inside a loss.
Array = Any
TRACED_TYPES = (np.ndarray, np.generic, float, jax.Array, jax.ShapeDtypeStruct)


@dataclass(kw_only=True)
class RolloutBatch:
    """A row for each step that is learned from. `[B, T]` arrays line up with `token_ids`.

    Subclass it as a dataclass to add fields. In a loss, any but arrays, numbers and strings are None.
    """

    token_ids: Array  # [B, T]: the context, then the response, then padding
    response_mask: (
        Array  # [B, T]: true on the tokens that are trained on; the floats below are zero elsewhere
    )
    sampler_log_probs: Array  # [B, T]
    token_rewards: (
        Array  # [B, T]: a turn's reward is on its last token, unless single tokens earned it
    )
    rewards: Array  # [B]: NaN where a completion was not scored
    group_ids: Array  # [B]
    group_size: int
    tree_ids: Array = (
        None  # [B]: the rows of one tree are packed together; the default is the groups
    )
    old_log_probs: Array = (
        None  # [B, T]: the trainer's own, before this rollout's updates; always set inside a loss
    )
    ref_log_probs: Array = None  # [B, T]: set if there is a reference
    values: Array = None  # [B, T]: the critic's, before this rollout's updates
    returns: Array = None  # [B, T]: the critic's targets
    entropy: Array = None  # [B, T]: of the current policy, with gradient; set only inside a loss

    def __init_subclass__(cls) -> None:
        _register(cls)

    @classmethod
    def from_steps(cls, steps: Sequence[Node], mask_truncated: bool = False, **fields: Any) -> Self:
        """`fields` are those that a subclass adds."""
        token_ids = pad([step.context_ids + step.completion.tokens for step in steps], np.int32)
        mask = np.zeros(token_ids.shape, bool)
        log_probs, token_rewards = np.zeros((2, *token_ids.shape), np.float32)
        for row, step in enumerate(steps):
            if mask_truncated and step.completion.finish_reason == "length":
                continue
            for turn in (turn for turn in step.turns if turn.completion.tokens):
                span = slice(
                    len(turn.context_ids), len(turn.context_ids) + len(turn.completion.tokens)
                )
                mask[row, span], log_probs[row, span] = True, turn.completion.log_probs
                token_rewards[row, span] = 0 if turn.token_rewards is None else turn.token_rewards
                token_rewards[row, span.stop - 1] += (
                    (turn.reward or 0) + turn.future - token_rewards[row, span].sum()
                )
        groups = np.unique([step.group for step in steps], return_inverse=True)[1]
        return cls(
            token_ids=token_ids,
            response_mask=mask,
            sampler_log_probs=log_probs,
            token_rewards=token_rewards,
            rewards=np.array(
                [np.nan if step.total_reward is None else step.total_reward for step in steps],
                np.float64,
            ),
            group_ids=groups.astype(np.int32),
            tree_ids=np.unique([step.tree for step in steps], return_inverse=True)[1].astype(
                np.int32
            ),
            group_size=int(np.bincount(groups).max()),
            **fields,
        )

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def take(self, rows: np.ndarray) -> Self:
        """The rows where `rows` is true. An array with a first axis of another length is kept whole."""
        index = slice(None) if rows.all() else rows  # a slice copies nothing
        return jax.tree.map(lambda x: x[index] if np.shape(x)[:1] == rows.shape else x, self)

    def sequences(self, rows: np.ndarray | None = None) -> Sequences:
        """What a model is to score: all rows, or those where `rows` is true."""
        mask = self.response_mask if rows is None else self.response_mask & rows[:, None]
        return Sequences(
            self.token_ids, mask, self.group_ids if self.tree_ids is None else self.tree_ids
        )

    def log_ratios(self) -> Array:
        """Policy over reference for each token. The sampler's log-probs stand in for old ones that cost no pass."""
        return (
            self.sampler_log_probs if self.old_log_probs is None else self.old_log_probs
        ) - self.ref_log_probs


def _register(cls: type[RolloutBatch]) -> None:
    """Makes a batch class a pytree. Ints and strings are compiled in, so that they can be used as shapes."""

    def flatten(batch: RolloutBatch) -> tuple[list[Any], tuple]:
        values = batch.fields()
        arrays = {name: x for name, x in values.items() if isinstance(x, TRACED_TYPES)}
        rest = tuple(
            (name, x if isinstance(x, int | str) else None)
            for name, x in values.items()
            if name not in arrays
        )
        return list(arrays.values()), (tuple(arrays), rest)

    def unflatten(static: tuple, arrays: Any) -> RolloutBatch:
        batch = object.__new__(cls)
        for name, value in (*zip(static[0], arrays, strict=True), *static[1]):
            setattr(batch, name, value)
        return batch

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register(RolloutBatch)
