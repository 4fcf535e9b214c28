"""Scores whole answers with a reward model, at the token where transformers would."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunix_like.batching.planner import Planner
from tunix_like.batching.trie import Sequences
from tunix_like.config.training import TrainingConfig
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.chat.examples import Dropped, Example, Examples
from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import folder as files
from tunix_like.models.snapshot import Binding, Snapshot
from tunix_like.training import scoring
from tunix_like.training.readouts import Scores


def to_be_scored(model: Decoder, codec: ChatCodec, row: Row, answered: Example) -> Example:
    """The whole rendering, up to its last token that is not the padding id, and one placeholder to score after it."""
    is_chat = any(isinstance(row.get(name), list) for name in ("prompt", "chosen", "answer_a"))
    ids = np.array([*answered.ids, *(codec.after_turn if is_chat else [])])
    last = np.flatnonzero(ids != model.source.config.get("pad_token_id")).max(initial=0)
    return Example.after(ids[: last + 1].tolist(), [0])


class RewardModel:
    """A sequence classifier with one label, as a reward function. It reads text through its own tokenizer.

    It is shown the whole turn, reasoning included. A turn that is too long for its context is unscored.
    """

    __name__ = "reward_model"

    def __init__(self, model: Decoder, tokenizer: files.Tokenizer | None = None) -> None:
        require(
            model.ends.score is not None,
            "A reward model must be a sequence classifier, such as `reward` trains.",
        )
        self._binding = Binding(model)
        self.planner = Planner(TrainingConfig())
        self.options = {"model": model.source.name}
        codec = ChatCodec(tokenizer or model.source.tokenizer)
        self._examples = Examples(codec, model.spec.max_positions)

    @property
    def weights(self) -> Snapshot:
        return self._binding.snapshot()

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        tools: Sequence[Any] | None = None,
        prefill: Sequence[str] | None = None,
    ) -> list[float | None]:
        groups: list[list[Example]] = []  # the answers to one prompt, whose tokens they share
        scored: list[int] = []
        for i, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            # A thought that the actor's template opened is not in the messages, and would pass for the answer.
            opened = prefill[i] if prefill and not isinstance(prompt, str) else ""
            row = {
                "prompt": prompt,
                "completion": opened + completion,
                "tools": tools[i] if tools else None,
            }
            try:
                answered = self._examples.answer(row, "completion")
            except Dropped:
                continue
            if not scored or prompt != prompts[scored[-1]]:
                groups.append([])
            groups[-1].append(
                to_be_scored(self._binding.model, self._examples.codec, row, answered)
            )
            scored.append(i)

        scores: dict[int, float] = {}
        if scored:
            read = scoring.score(
                self._binding.for_inference(), self.planner, Sequences.of(groups), Scores()
            )
            scores = dict(zip(scored, read["scores"].sum(1).tolist(), strict=True))
        return [scores.get(i) for i in range(len(completions))]
