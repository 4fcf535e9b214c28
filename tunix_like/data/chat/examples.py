"""Turns a row into sequences of token ids, each with a mask of the tokens to train on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from tunix_like.data.chat.answers import NO_END_TOKEN, ReasoningIsOff, Tools
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.escapes import Encoding
from tunix_like.data.chat.labels import is_desirable, mask_bad_answers, rank_by_votes
from tunix_like.data.chat.thoughts import without_second_opening
from tunix_like.data.chat.turns import Turn
from tunix_like.data.columns import missing_columns
from tunix_like.data.contents import as_text
from tunix_like.data.rows import Row
from tunix_like.errors import UserError, require
from tunix_like.models.hf.chat_fallbacks import Message


class RowDropped(UserError):
    """A row is well formed, but nothing can be learned from it. It is counted and skipped."""


@dataclass(frozen=True)
class Example:
    """One sequence to train on or to score.

    Attributes:
        ids: The token ids.
        trained: The loss mask. It is false for the first token, which nothing predicts.
    """

    ids: Int[np.ndarray, "T"]
    trained: Bool[np.ndarray, "T"]

    @classmethod
    def from_prompt_and_answer(cls, context: Sequence[int], answer: Sequence[int]) -> "Example":
        """Returns the sequence `context + answer`, in which only the answer is trained."""
        ids = np.array([*context, *answer], np.int32)
        first_trained = max(len(context), 1)
        return cls(ids, np.arange(len(ids)) >= first_trained)


@dataclass(frozen=True)
class _Rendering:
    """An example with the text that it encodes, in which earlier turns may be found."""

    text: str
    encoding: Encoding
    example: Example


class ExampleBuilder:
    """Makes the examples of a row in the standard layout.

    The tokens before a trained answer are those that sampling gives its prompt. The trained tokens
    are the answer's, with one end token. Nothing is truncated: a row that is too long raises
    `Dropped`.

    Args:
        codec: The tokenizer and its chat template.
        context: The model's context length.
        max_length: The most tokens in one example, if that is to be less than `context`.
    """

    def __init__(self, codec: ChatCodec, context: int, max_length: int | None = None) -> None:
        self.codec = codec
        self.max_length = min(max_length or context, context)

    def supervised(self, row: Row) -> list[Example]:
        """Returns SFT's examples of a completion, the assistant's turns, or a plain text."""
        has_prompt = row.get("prompt") is not None
        if has_prompt and "completion" in row:
            completion = row["completion"]
            if isinstance(completion, str) and not completion.strip():
                raise RowDropped("The completion is blank.")
            masked_row = {**row, "completion": mask_bad_answers(completion)}
            return self._answer_examples(masked_row, "completion")
        if row.get("messages"):
            return self._chat_examples(mask_bad_answers(row["messages"]), row.get("tools"))
        if "text" in row:
            return self._text_examples(as_text(row["text"], "text"))
        if has_prompt and "chosen" in row:
            return self._answer_examples(row, "chosen")
        raise missing_columns(row, "prompt", "completion")

    def pair(self, row: Row) -> list[Example]:
        """Returns the chosen answer and the rejected one, each after the prompt."""
        names = ("chosen", "rejected")
        if "winner" in row and "answer_a" in row and "answer_b" in row:
            ranked_names = rank_by_votes(row["winner"])
            if ranked_names is None:
                raise RowDropped("Neither answer won most of the votes.")
            names = ranked_names
        if row.get("prompt") is None or not all(name in row for name in names):
            raise missing_columns(row, "prompt", "chosen", "rejected")

        chosen, rejected = (self._single_example(row, name) for name in names)
        if np.array_equal(chosen.ids, rejected.ids):
            raise RowDropped("The two answers are the same.")
        return [chosen, rejected]

    def labelled(self, row: Row) -> list[tuple[Example, bool]]:
        """Returns KTO's example with whether it is desirable. A pair gives one of each kind."""
        if "label" not in row and ("chosen" in row or "winner" in row):
            chosen, rejected = self.pair(row)
            return [(chosen, True), (rejected, False)]
        has_answer = "completion" in row or row.get("messages")
        if row.get("prompt") is None or "label" not in row or not has_answer:
            raise missing_columns(row, "prompt", "completion", "label")

        desirable = is_desirable(row["label"])
        if "completion" not in row:
            after_prompt = row["messages"][len(row["prompt"]) :]
            row = {**row, "completion": after_prompt}
        return [(self._single_example(row, "completion"), desirable)]

    def answer(self, row: Row, name: str) -> Example:
        """Returns the sampled answer in the column `name`, after its prompt, for scoring.

        If it has reasoning for which the prompt leaves no room, thinking is enabled for this row.
        """
        try:
            return self._single_example(row, name)
        except ReasoningIsOff:
            return self._with_thinking._single_example(row, name)

    @functools.cached_property
    def _with_thinking(self) -> "ExampleBuilder":
        return ExampleBuilder(
            self.codec.with_template_kwargs({"enable_thinking": True}), self.max_length
        )

    def _single_example(self, row: Row, name: str) -> Example:
        """Returns the answer in the column `name`, which must fit into one sequence."""
        examples = self._answer_examples(row, name)
        if len(examples) != 1:
            raise UserError(
                f"{name!r} has several turns, which this chat template can't show in one sequence."
            )
        return examples[0]

    def _answer_examples(self, row: Row, name: str) -> list[Example]:
        """Returns the examples that train the column `name` after the row's prompt."""
        prompt = _text_or_messages(row, "prompt")
        answer = _text_or_messages(row, name)
        if isinstance(prompt, str) and isinstance(answer, str):
            return [self._completion_example(prompt, answer)]

        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}]
        require(prompt and answer, f"'prompt' and {name!r} each need a message.")
        ends_in_prefill = prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
        is_continued = ends_in_prefill and answer[0]["role"] == "assistant"
        return self._chat_examples(prompt + answer, row.get("tools"), len(prompt), is_continued)

    def _completion_example(self, prompt: str, answer: str) -> Example:
        """Returns the example of a string after a string, with no chat template."""
        prompt_ids = self.codec.encode_prompt(prompt)
        answer = without_second_opening(prompt, answer)
        joint_ids = self.codec.encode_prompt(prompt + answer)
        if joint_ids[: len(prompt_ids)] == prompt_ids:
            answer_ids = joint_ids[len(prompt_ids) :]
        else:  # A token spans the end of the prompt.
            answer_ids = self.codec.encode_continuation(answer)
        example = Example.from_prompt_and_answer(prompt_ids, self._with_end_token(answer_ids))
        self._drop_if_too_long(example)
        return example

    def _text_examples(self, text: str) -> list[Example]:
        """Splits plain text into pieces of `max_length` tokens, all of which are trained."""
        if not text.strip():
            raise RowDropped("The text is empty.")
        ids = self._with_end_token(self.codec.encode_prompt(text))
        # Each piece starts on the last token of the one before, so every token is a target once.
        starts = range(0, len(ids) - 1, self.max_length - 1)
        return [
            Example.from_prompt_and_answer([], ids[start : start + self.max_length])
            for start in starts
        ]

    def _with_end_token(self, ids: list[int]) -> list[int]:
        """Returns `ids` ending in exactly one end token.

        If they end in a run of end tokens and white space, they are cut after the run's first end
        token. Otherwise the tokenizer's end token is added.
        """
        first_end_token = None
        for index in reversed(range(len(ids))):
            if ids[index] in self.codec.stop_ids:
                first_end_token = index
            elif not self.codec.decode([ids[index]], keep_control=True).isspace():
                break
        if first_end_token is not None:
            return ids[: first_end_token + 1]

        eos_id = self.codec.tokenizer.eos_token_id
        require(eos_id is not None, NO_END_TOKEN)
        return [*ids, eos_id]

    def _chat_examples(
        self,
        messages: list[Message],
        tools: Tools,
        first_trained: int = 0,
        is_continued: bool = False,
    ) -> list[Example]:
        """Returns examples that train each of the assistant's turns once.

        A turn shares a later turn's example if that starts with exactly its tokens. Any other turn,
        such as one whose reasoning the template drops later on, gets an example of its own.

        Args:
            messages: The whole conversation.
            tools: The tools that the model may call.
            first_trained: The index of the first message that may be trained.
            is_continued: Whether that message is the rest of the one before it.
        """
        latest_first = reversed(_trained_turns(messages, first_trained))
        continuing = first_trained if is_continued else None
        renderings: list[_Rendering] = []
        for turn in self.codec.turns(messages, tools, latest_first, continuing):
            if not self._train_in_later_example(turn, renderings):
                renderings.append(self._render(turn))
        return [rendering.example for rendering in reversed(renderings)]

    def _render(self, turn: Turn) -> _Rendering:
        encoding, answer = self.codec.encode_turn(turn)
        example = Example.from_prompt_and_answer(encoding.ids[: answer.start], encoding.ids[answer])
        self._drop_if_too_long(example)
        return _Rendering(turn.prompt + turn.answer, encoding, example)

    def _train_in_later_example(self, turn: Turn, renderings: Sequence[_Rendering]) -> bool:
        """Marks the answer as trained in a rendering that starts with `turn`, if there is one."""
        text = turn.prompt + turn.answer
        for rendering in renderings:
            if not rendering.text.startswith(text):
                continue
            answer = self.codec.find_answer(turn, rendering.encoding)
            if answer is not None:
                rendering.example.trained[answer] = True
                return True
        return False

    def _drop_if_too_long(self, example: Example) -> None:
        if len(example.ids) > self.max_length:
            raise RowDropped(
                f"It has {len(example.ids)} tokens, and max_length is {self.max_length}."
            )


def _text_or_messages(row: Row, name: str) -> str | list[Message]:
    value = row[name]
    return value if isinstance(value, list) else as_text(value, name)


def _trained_turns(messages: Sequence[Message], first_trained: int) -> list[int]:
    """Returns the indices of the assistant's messages from `first_trained` on, unless of weight 0.

    A message that opens the conversation follows no prompt, and so is context only.
    """
    indices = []
    for index in range(first_trained, len(messages)):
        message = messages[index]
        if message["role"] == "assistant":
            if index > 0 and message.get("weight", 1):
                indices.append(index)
        elif message.get("weight"):
            raise UserError(
                f"A message of role {message['role']!r} is marked to be trained on, "
                "but only the assistant's can be. Remove its mark."
            )
    if not indices:
        raise RowDropped("There is no answer by the assistant to train on.")
    return indices
