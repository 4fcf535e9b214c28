"""Scores whole answers with a reward model, at the token where transformers would."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunix_like.batching.planner import Planner
from tunix_like.batching.sequences import Sequences
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.chat.examples import Example, ExampleBuilder, RowDropped
from tunix_like.data.rows import Row
from tunix_like.errors import require
from tunix_like.models import copies
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.training import scoring
from tunix_like.training.readouts import Scores


def for_scalar_head(model: LanguageModel, codec: ChatCodec, row: Row, answer: Example) -> Example:
    """Returns the example whose one output is the score of a rendered answer.

    transformers reads the score at the last token that is not the padding id. An output belongs
    to the token after its position, so a placeholder follows that token as the only target.
    """
    is_chat = any(isinstance(row.get(name), list) for name in ("prompt", "chosen", "answer_a"))
    ids = np.array([*answer.ids, *(codec.after_turn if is_chat else [])])
    last = np.flatnonzero(ids != model.source.config.get("pad_token_id")).max(initial=0)
    return Example.from_prompt_and_answer(ids[: last + 1].tolist(), [0])


class RewardModel:
    """A sequence classifier with one label, as a reward function.

    It reads text through its own tokenizer, and is shown the whole turn, reasoning included. A
    turn that is too long for its context is unscored.
    """

    __name__ = "reward_model"

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer | None = None) -> None:
        require(
            isinstance(model, LanguageModel) and model.has_scalar_head,
            "A reward model must be a sequence classifier, such as `reward` trains.",
        )
        self.model = model
        self.options = {"model": model.source.name}
        self._planner = Planner()
        self._casts = copies.CopyCache()
        self._codec = ChatCodec(tokenizer or model.source.tokenizer)
        self._examples = ExampleBuilder(self._codec, model.max_positions)

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[str],
        tools: Sequence[Any] | None = None,
        prefill: Sequence[str] | None = None,
    ) -> list[float | None]:
        groups: list[list[Example]] = []  # The answers to one prompt share its tokens.
        scored: list[int] = []
        for i, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            # A thought that the actor's template opened is not in the messages. Without its
            # opening, it would pass for the answer.
            if prefill and not isinstance(prompt, str):
                completion = prefill[i] + completion
            row = {"prompt": prompt, "completion": completion, "tools": tools[i] if tools else None}
            try:
                answer = self._examples.answer(row, "completion")
            except RowDropped:
                continue
            if not scored or prompt != prompts[scored[-1]]:
                groups.append([])
            groups[-1].append(for_scalar_head(self.model, self._codec, row, answer))
            scored.append(i)

        scores: dict[int, float] = {}
        if scored:
            model = copies.in_compute_dtype(self.model, self._casts)
            outputs = scoring.score(model, self._planner, Sequences.of(groups), Scores())
            scores = dict(zip(scored, outputs["scores"].sum(1).tolist(), strict=True))
        return [scores.get(i) for i in range(len(completions))]
