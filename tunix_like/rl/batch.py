"""The batches that advantages and losses are computed from.

`collate_fn` returns a `RolloutBatch`, a subclass of it, or any dataclass. Each of its fields that
is a `SequenceBatch` is scored by the model too.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from tunix_like.batching.sequences import Sequences
from tunix_like.data.chat.examples import Example
from tunix_like.errors import require
from tunix_like.rl.graph import Node
from tunix_like.shapes import pad

# It is a NumPy array on the host, and a JAX array inside a loss.
BatchArray = Any


@dataclass(kw_only=True)
class RolloutBatch:
    """One sequence for each step that is learned from. Subclass it as a dataclass to add fields.

    `[B, T]` arrays line up with `token_ids`, and their floats are zero outside `response_mask`.

    Attributes:
        token_ids: `[B, T]`. Each sequence is its context, then its response, then padding.
        response_mask: `[B, T]`. It is true on the tokens that are trained on.
        sampler_log_probs: `[B, T]`. The rollout engine gave these.
        token_rewards: `[B, T]`. A turn's reward is on its last token, unless tokens earned it.
        rewards: `[B]`. It is NaN where a completion was not scored.
        rewards_per_func: `[B, functions]`. These are the unweighted scores, or NaN.
        group_ids: `[B]`. Sequences with one id are compared with each other.
        group_size: The size of the largest group.
        tree_ids: `[B]`. Sequences with one id are packed together. The default is the groups.
        is_truncated: `[B]`. It is true where the completion hit the token limit.
        old_log_probs: `[B, T]`. These are the trainer's own, from before this batch's updates. On
            the host they are set only if there are several updates. In a loss they always are.
        ref_log_probs: `[B, T]`. They are set if there is a reference.
        values: `[B, T]`. These are the critic's, from before this batch's updates.
        returns: `[B, T]`. These are the critic's targets.
        entropy: `[B, T]`. It is the current policy's, with gradient, and is set only in a loss.
        token_weights: `[B]`. In a loss, what each token counts under `loss_agg_mode`.
        sequence_count: In a loss, the number of sequences that a `[B]` loss is averaged over.
    """

    token_ids: BatchArray
    response_mask: BatchArray
    sampler_log_probs: BatchArray
    token_rewards: BatchArray
    rewards: BatchArray
    group_ids: BatchArray
    group_size: int
    rewards_per_func: BatchArray = None
    tree_ids: BatchArray = None
    is_truncated: BatchArray = None
    old_log_probs: BatchArray = None
    ref_log_probs: BatchArray = None
    values: BatchArray = None
    returns: BatchArray = None
    entropy: BatchArray = None
    token_weights: BatchArray = None
    sequence_count: BatchArray = None

    @classmethod
    def from_steps(cls, steps: Sequence[Node], mask_truncated: bool = False, **fields: Any) -> Self:
        """Returns the batch of these steps. `fields` are those that a subclass adds."""
        token_ids = pad([step.context_ids + step.completion.tokens for step in steps], np.int32)
        mask = np.zeros(token_ids.shape, bool)
        log_probs = np.zeros(token_ids.shape, np.float32)
        token_rewards = np.zeros(token_ids.shape, np.float32)
        for i, step in enumerate(steps):
            for turn in step.turns:
                if not turn.completion.tokens:
                    continue
                start = len(turn.context_ids)
                end = start + len(turn.completion.tokens)
                mask[i, start:end] = True
                log_probs[i, start:end] = turn.completion.log_probs
                if turn.token_rewards is not None:
                    token_rewards[i, start:end] = turn.token_rewards
                rest = (turn.reward or 0) + turn.future - token_rewards[i, start:end].sum()
                token_rewards[i, end - 1] += rest

        names = list(dict.fromkeys(name for step in steps for name in step.scores))
        scores = [[step.scores.get(name) for name in names] for step in steps]
        group_ids = _numbered([step.group for step in steps])
        batch = cls(
            token_ids=token_ids,
            response_mask=mask,
            sampler_log_probs=log_probs,
            token_rewards=token_rewards,
            rewards=np.array([step.total_reward for step in steps], np.float64),  # None is NaN.
            rewards_per_func=np.array(scores, np.float64),
            group_ids=group_ids,
            tree_ids=_numbered([step.tree for step in steps]),
            group_size=int(np.bincount(group_ids).max()),
            is_truncated=np.array([step.completion.finish_reason == "length" for step in steps]),
            **fields,
        )
        if mask_truncated:
            mask_out_truncated(batch)
        return batch

    def fields(self) -> dict[str, Any]:
        """Returns the fields by name, as registered estimators and losses get them."""
        return batch_fields(self)

    def sequences(self) -> Sequences:
        """Returns what a model is to score."""
        groups = self.group_ids if self.tree_ids is None else self.tree_ids
        return Sequences(self.token_ids, self.response_mask, groups)

    def log_ratios(self) -> BatchArray:
        """Returns each token's log-prob less the reference's.

        Without `old_log_probs`, which would cost a pass, it uses those of the sampler.
        """
        log_probs = self.sampler_log_probs if self.old_log_probs is None else self.old_log_probs
        return log_probs - self.ref_log_probs


@jax.tree_util.register_dataclass
@dataclass(kw_only=True)
class SequenceBatch:
    """Sequences whose log-probs a loss wants. Make one a field of the batch that you collate.

    Attributes:
        token_ids: `[N, T]`.
        response_mask: `[N, T]`. It is true on the tokens to score, and never on the first.
        group_ids: `[N]`. Sequences with one id are packed together, and share their prefix.
        log_probs: `[N, T]`. In a loss, these are the current policy's, with gradient.
        is_truncated, entropy, old_log_probs, ref_log_probs: They are as in `RolloutBatch`.
    """

    token_ids: BatchArray
    response_mask: BatchArray
    group_ids: BatchArray
    is_truncated: BatchArray = None
    log_probs: BatchArray = None
    entropy: BatchArray = None
    old_log_probs: BatchArray = None
    ref_log_probs: BatchArray = None

    @classmethod
    def from_steps(cls, steps: Sequence[Node]) -> "SequenceBatch":
        """Returns the sequences of these steps, in which the model's own turns are scored."""
        rollouts = RolloutBatch.from_steps(steps)
        return cls(
            token_ids=rollouts.token_ids,
            response_mask=rollouts.response_mask,
            group_ids=rollouts.tree_ids,
            is_truncated=rollouts.is_truncated,
        )

    @classmethod
    def from_tokens(
        cls, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]]
    ) -> "SequenceBatch":
        """Returns each prompt followed by its response, which is scored."""
        require(
            len(prompts) == len(responses) > 0 and all(len(prompt) for prompt in prompts),
            "from_tokens needs a response for each prompt, and at least one token in each prompt.",
        )
        pairs = zip(prompts, responses, strict=True)
        sequences = Sequences.of(
            [[Example.from_prompt_and_answer(list(p), list(r))] for p, r in pairs]
        )
        return cls(
            token_ids=sequences.token_ids,
            response_mask=sequences.mask,
            group_ids=sequences.group_ids,
        )

    def sequences(self) -> Sequences:
        """Returns what a model is to score."""
        return Sequences(self.token_ids, self.response_mask, self.group_ids)


Scored = RolloutBatch | SequenceBatch
# The key of a `RolloutBatch` itself among the scored parts of a batch. No field has this name.
ROLLOUTS = ""


def scored_parts(batch: object) -> dict[str, Scored]:
    """Returns all that the model is to score: a `RolloutBatch`, and each `SequenceBatch` field."""
    parts: dict[str, Scored] = {ROLLOUTS: batch} if isinstance(batch, RolloutBatch) else {}
    for name, value in batch_fields(batch).items():
        if isinstance(value, SequenceBatch):
            parts[name] = value
    return parts


def mask_out_truncated(part: Scored) -> None:
    """Takes the completions that hit the token limit out of the mask, in place."""
    if part.is_truncated is None:
        return
    is_kept = ~part.is_truncated[:, None]
    part.response_mask = part.response_mask & is_kept
    if isinstance(part, RolloutBatch):
        part.sampler_log_probs = np.where(is_kept, part.sampler_log_probs, 0)
        part.token_rewards = np.where(is_kept, part.token_rewards, 0)


def check_batch(batch: object, vocab_size: int) -> None:
    """Refuses a result of `collate_fn` that the model can't be run on."""
    require(
        dataclasses.is_dataclass(batch) and scored_parts(batch),
        "collate_fn must return a RolloutBatch, or a dataclass with at least one field that is a "
        f"tl.SequenceBatch. It returned a {type(batch).__name__}.",
    )
    for name, part in scored_parts(batch).items():
        if isinstance(part, SequenceBatch):
            ids = part.token_ids
            require(
                np.shape(ids) == np.shape(part.response_mask)
                and not part.response_mask[:, 0].any(),
                f"{name}.response_mask must have the shape of token_ids, and a false first column.",
            )
            require(
                ids.min() >= 0 and ids.max() < vocab_size,
                f"{name}.token_ids has an id outside the vocabulary of {vocab_size}.",
            )


def batch_fields(batch: Any) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchTree:
    """A batch of any dataclass, as a pytree that a compiled loss can take.

    Arrays and floats are traced. Ints and strings are compiled in, so that they can be used as
    shapes. Any other field is None in the loss.
    """

    arrays: dict[str, Any]
    constants: tuple[tuple[str, int | str | None], ...] = dataclasses.field(
        metadata={"static": True}
    )
    batch_class: type = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, batch: object) -> "BatchTree":
        arrays = {}
        constants = []
        for name, value in batch_fields(batch).items():
            if isinstance(value, np.ndarray | np.generic | float | jax.Array | SequenceBatch):
                arrays[name] = value
            else:
                constants.append((name, value if isinstance(value, int | str) else None))
        return cls(arrays, tuple(constants), type(batch))

    def unflatten(self) -> Any:
        """Returns a new batch with these fields, without running its `__init__`."""
        batch: object = object.__new__(self.batch_class)
        for name, value in (*self.arrays.items(), *self.constants):
            object.__setattr__(batch, name, value)
        return batch


def take(batch: Any, is_kept: np.ndarray) -> Any:
    """Returns some of a batch's sequences. An array of another length is kept whole."""
    index = slice(None) if is_kept.all() else is_kept  # A slice copies nothing.

    def take_from(x: BatchArray) -> BatchArray:
        return x[index] if np.shape(x)[:1] == is_kept.shape else x

    return jax.tree.map(take_from, BatchTree.of(batch)).unflatten()


def _numbered(ids: Sequence[int]) -> np.ndarray:
    """Replaces 64-bit ids by small ones."""
    _, numbers = np.unique(np.array(ids, np.uint64), return_inverse=True)
    return numbers.astype(np.int32)
