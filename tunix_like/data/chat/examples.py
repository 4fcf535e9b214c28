"""Rows to token ids, with a mask of the tokens to train on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunix_like.data.chat.codec import ChatCodec, Message
from tunix_like.data.chat.escapes import Encoding
from tunix_like.data.chat.turns import ReasoningIsOff, Tools, Turn, without_second_opening
from tunix_like.data.columns import missing_columns
from tunix_like.data.messages import TRUTH_VALUES, as_text
from tunix_like.data.rows import Row
from tunix_like.errors import UserError, require

VOTES = {"1": 1, "a": 1, "model_a": 1, "2": -1, "b": -1, "model_b": -1, "0": 0, "tie": 0}


class Dropped(UserError):
    """A row that is well formed, but that nothing can be learned from. It is counted, and the run goes on."""


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    trained: np.ndarray  # of bool; never the first token

    @classmethod
    def after(cls, context: Sequence[int], answer: Sequence[int]) -> "Example":
        ids = np.array([*context, *answer], np.int32)
        return cls(ids, np.arange(len(ids)) >= max(len(context), 1))


@dataclass(frozen=True)
class _Rendering:
    """An example with the text that it encodes, in which earlier turns may be found."""

    text: str
    encoding: Encoding
    example: Example


class Examples:
    """Makes the examples of one row. Nothing is ever cut off: a row that is too long raises `Dropped`.

    The tokens before a trained answer are those that sampling gives its prompt. The trained tokens are the answer's,
    with one end token.
    """

    def __init__(self, codec: ChatCodec, context: int, max_length: int | None = None) -> None:
        self.codec = codec
        self.max_length = min(max_length or context, context)

    def supervised(self, row: Row) -> list[Example]:
        """A conversation's assistant turns, a prompt's completion, or all of a plain text."""
        if row.get("prompt") is not None and "completion" in row:
            if isinstance(row["completion"], str) and not row["completion"].strip():
                raise Dropped("The completion is blank.")
            return self._answers(
                {**row, "completion": _without_bad_answers(row["completion"])}, "completion"
            )
        if row.get("messages"):
            return self._turns(_without_bad_answers(row["messages"]), row.get("tools"), 0)
        if "text" in row:
            return self._text(as_text(row["text"], "text"))
        if row.get("prompt") is not None and "chosen" in row:
            return self._answers(row, "chosen")
        raise missing_columns(row, "prompt", "completion")

    def pair(self, row: Row) -> list[Example]:
        """The chosen answer and the rejected one, each after the prompt."""
        names = ["chosen", "rejected"]
        if "winner" in row and "answer_a" in row and "answer_b" in row:
            names = (
                ["answer_a", "answer_b"]
                if _verdict(row["winner"]) == 1
                else ["answer_b", "answer_a"]
            )
        if row.get("prompt") is None or not all(name in row for name in names):
            raise missing_columns(row, "prompt", "chosen", "rejected")
        examples = [self._one_answer(row, name) for name in names]
        if np.array_equal(examples[0].ids, examples[1].ids):
            raise Dropped("The two answers are the same.")
        return examples

    def labelled(self, row: Row) -> list[tuple[Example, bool]]:
        """An answer that is marked good or bad. A pair gives one of each."""
        if "label" not in row and ("chosen" in row or "winner" in row):
            return list(zip(self.pair(row), (True, False), strict=True))
        if (
            row.get("prompt") is None
            or "label" not in row
            or not ("completion" in row or row.get("messages"))
        ):
            raise missing_columns(row, "prompt", "completion", "label")
        label = str(row["label"]).strip().lower()
        require(
            label in TRUTH_VALUES, f"'label' must be true or false, but is {row['label']!r:.40}."
        )
        answered = (
            row
            if "completion" in row
            else {**row, "completion": row["messages"][len(row["prompt"]) :]}
        )
        return [(self._one_answer(answered, "completion"), TRUTH_VALUES[label])]

    def answer(self, row: Row, name: str) -> Example:
        """An answer that a model has sampled, for scoring. Any reasoning follows a prompt that allows it."""
        try:
            return self._one_answer(row, name)
        except ReasoningIsOff:
            return self._with_reasoning._one_answer(row, name)

    @functools.cached_property
    def _with_reasoning(self) -> "Examples":
        return Examples(self.codec.using({"enable_thinking": True}), self.max_length)

    def _one_answer(self, row: Row, name: str) -> Example:
        examples = self._answers(row, name)
        require(
            len(examples) == 1,
            f"{name!r} has several turns, which this chat template can't show in one sequence.",
        )
        return examples[0]

    def _answers(self, row: Row, name: str) -> list[Example]:
        prompt: Any = (
            row["prompt"] if isinstance(row["prompt"], list) else as_text(row["prompt"], "prompt")
        )
        answer: Any = row[name] if isinstance(row[name], list) else as_text(row[name], name)
        if isinstance(prompt, str) and isinstance(answer, str):
            return [self._continuation(prompt, answer)]
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answer = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        require(prompt and answer, f"'prompt' and {name!r} each need a message.")
        is_begun = prompt[-1]["role"] == answer[0]["role"] == "assistant" and not prompt[-1].get(
            "tool_calls"
        )
        return self._turns(prompt + answer, row.get("tools"), len(prompt), is_begun)

    def _continuation(self, prompt: str, answer: str) -> Example:
        context = self.codec.encode_prompt(prompt)
        answer = without_second_opening(prompt, answer)
        together = self.codec.encode_prompt(prompt + answer)
        ids = together[len(context) :]
        if together[: len(context)] != context:  # a token reaches across the end of the prompt
            ids = self.codec.encode_continuation(answer)
        return self._fitting(Example.after(context, self._ended(ids)))

    def _text(self, text: str) -> list[Example]:
        if not text.strip():
            raise Dropped("The text is empty.")
        ids, size = self._ended(self.codec.encode_prompt(text)), self.max_length
        # Each piece starts on the last token of the one before, so that every token is a target once.
        return [
            Example.after([], ids[start : start + size])
            for start in range(0, len(ids) - 1, size - 1)
        ]

    def _ended(self, ids: list[int]) -> list[int]:
        """`ids` with one end token: their own if at most white space follows it, or else the tokenizer's."""
        stop_ids = self.codec.stop_ids
        end = len(ids)
        while end and (
            ids[end - 1] in stop_ids
            or self.codec.decode(ids[end - 1 : end], keep_control=True).isspace()
        ):
            end -= 1
        for i in range(end, len(ids)):
            if ids[i] in stop_ids:
                return ids[: i + 1]
        eos = self.codec.tokenizer.eos_token_id
        require(eos is not None, "The tokenizer has no end token to close an answer with.")
        return [*ids, eos]

    def _turns(
        self, messages: list[Message], tools: Tools, first: int, is_begun: bool = False
    ) -> list[Example]:
        """Trains each of the assistant's turns from `first` on. With `is_begun`, the message before starts the first.

        A turn shares a later turn's example if that starts with exactly its tokens. Others, such as those whose
        reasoning the template drops later, get one of their own.
        """
        latest_first = reversed(_trained_turns(messages, first))
        renderings: list[_Rendering] = []
        for turn in self.codec.turns(
            messages, tools, latest_first, continuing=first if is_begun else None
        ):
            if not any(self._train_within(rendering, turn) for rendering in renderings):
                encoding, answer = self.codec.encode_turn(turn)
                example = self._fitting(
                    Example.after(encoding.ids[: answer.start], encoding.ids[answer])
                )
                renderings.append(_Rendering(turn.prompt + turn.answer, encoding, example))
        return [rendering.example for rendering in reversed(renderings)]

    def _train_within(self, rendering: _Rendering, turn: Turn) -> bool:
        """Marks the turn's answer as trained, if the rendering starts with the turn."""
        if not (
            rendering.text.startswith(turn.prompt)
            and rendering.text.startswith(turn.answer, len(turn.prompt))
        ):
            return False
        answer = self.codec.find_answer(turn, rendering.encoding)
        if answer:
            rendering.example.trained[answer] = True
        return answer is not None

    def _fitting(self, example: Example) -> Example:
        if len(example.ids) > self.max_length:
            raise Dropped(f"It has {len(example.ids)} tokens, and max_length is {self.max_length}.")
        return example


def _without_bad_answers(messages: Any) -> Any:
    """Makes each message whose `label` is false context only. Pairs and KTO learn from bad answers, but not SFT."""
    if not isinstance(messages, list):
        return messages
    return [
        {**message, "weight": 0}
        if TRUTH_VALUES.get(str(message.get("label")).lower()) is False
        else message
        for message in messages
    ]


def _trained_turns(messages: Sequence[Message], first: int) -> list[int]:
    """The indices of the assistant's messages from `first` on, but for those of weight 0.

    One that opens the conversation follows no prompt, so it is context only.
    """
    for message in messages[first:]:
        require(
            message["role"] == "assistant" or not message.get("weight"),
            f"A message of role {message['role']!r} is marked to be trained on, but only the assistant's can be. "
            "Remove its mark.",
        )
    turns = [
        i
        for i in range(max(first, 1), len(messages))
        if messages[i]["role"] == "assistant" and messages[i].get("weight", 1)
    ]
    if not turns:
        raise Dropped("There is no answer by the assistant to train on.")
    return turns


def _verdict(winner: Any) -> int:
    """1 if most votes are for the first answer, and -1 if for the second."""
    votes = [
        str(vote).strip().lower() for vote in (winner if isinstance(winner, list) else [winner])
    ]
    require(
        set(votes) <= VOTES.keys(),
        f"'winner' must be 1 or a, 2 or b, or 0 or tie, but is {winner!r:.40}.",
    )
    for side in (1, -1):
        if 2 * sum(VOTES[vote] == side for vote in votes) > len(votes):
            return side
    raise Dropped("Neither answer won most of the votes.")
