"""Rows to token ids, with a mask of the tokens to train on."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunix_like.data.chat import ChatCodec, Message, Prompt
from tunix_like.data.columns import missing_columns
from tunix_like.data.messages import as_text
from tunix_like.data.rows import Row
from tunix_like.errors import UserError, require

THINK = "<think>"
VOTES = {"1": 1, "a": 1, "model_a": 1, "2": -1, "b": -1, "model_b": -1, "0": 0, "tie": 0}
LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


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


class Examples:
    """Makes the examples of one row. Nothing is ever cut off: a row that is too long raises `Dropped`."""

    def __init__(self, codec: ChatCodec, context: int, max_length: int | None = None) -> None:
        self.codec, self.max_length = codec, min(max_length or context, context)

    def supervised(self, row: Row) -> list[Example]:
        """A conversation's assistant turns, a prompt's completion, or all of a plain text."""
        if row.get("prompt") is not None and "completion" in row:
            if isinstance(row["completion"], str) and not row["completion"].strip():
                raise Dropped("The completion is blank.")
            return self._answers(row, "completion")
        if row.get("messages"):
            return self._turns(row["messages"], row.get("tools"), 0)
        if "text" in row:
            return self._text(as_text(row["text"], "text"))
        if row.get("prompt") is not None and "chosen" in row:
            return self._answers(row, "chosen")
        raise missing_columns(row, "prompt", "completion")

    def pair(self, row: Row) -> list[Example]:
        """The chosen answer and the rejected one, each after the prompt."""
        names = ["chosen", "rejected"]
        if "winner" in row and "answer_a" in row and "answer_b" in row:
            names = ["answer_a", "answer_b"][:: _verdict(row["winner"])]
        if row.get("prompt") is None or not all(name in row for name in names):
            raise missing_columns(row, "prompt", "chosen", "rejected")
        examples = [self.answer(row, name) for name in names]
        if np.array_equal(examples[0].ids, examples[1].ids):
            raise Dropped("The two answers are the same.")
        return examples

    def labelled(self, row: Row) -> list[tuple[Example, bool]]:
        """An answer that is marked good or bad. A pair gives one of each."""
        if "label" not in row and ("chosen" in row or "winner" in row):
            return list(zip(self.pair(row), (True, False), strict=True))
        if row.get("prompt") is None or "label" not in row or not ("completion" in row or row.get("messages")):
            raise missing_columns(row, "prompt", "completion", "label")
        label = str(row["label"]).strip().lower()
        require(label in LABELS, f"'label' must be true or false, but is {row['label']!r:.40}.")
        answered = row if "completion" in row else {**row, "completion": row["messages"][len(row["prompt"]) :]}
        return [(self.answer(answered, "completion"), LABELS[label])]

    def answer(self, row: Row, name: str) -> Example:
        examples = self._answers(row, name)
        require(len(examples) == 1, f"{name!r} has several turns, which this chat template can't show in one sequence.")
        return examples[0]

    def _answers(self, row: Row, name: str) -> list[Example]:
        prompt: Any = row["prompt"] if isinstance(row["prompt"], list) else as_text(row["prompt"], "prompt")
        answer: Any = row[name] if isinstance(row[name], list) else as_text(row[name], name)
        if isinstance(prompt, str) and isinstance(answer, str):
            return [self._continuation(prompt, answer)]
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answer = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        require(prompt and answer, f"'prompt' and {name!r} each need a message.")
        if prompt[-1]["role"] != "assistant":
            return self._turns(prompt + answer, row.get("tools"), len(prompt))
        begun = prompt[-1]["content"]
        joined = answer[0] | {"content": begun + _without_second_tag(begun, answer[0]["content"])}
        return self._turns([*prompt[:-1], joined, *answer[1:]], row.get("tools"), len(prompt) - 1, prompt)

    def _continuation(self, prompt: str, answer: str) -> Example:
        context, answer = self.codec.encode_prompt(prompt), _without_second_tag(prompt, answer)
        # Encoded alone, an answer may gain a leading space. Encoded together, it may merge with the prompt's end.
        together = self.codec.encode_prompt(prompt + answer)
        ids = together[len(context) :] if together[: len(context)] == context else self.codec.encode(answer)
        return self._fitting(Example.after(context, self._ended(ids)))

    def _text(self, text: str) -> list[Example]:
        if not text.strip():
            raise Dropped("The text is empty.")
        ids, size = self._ended(self.codec.encode_prompt(text)), self.max_length
        # Each piece starts on the last token of the one before, so that every token is a target once.
        return [Example.after([], ids[start : start + size]) for start in range(0, len(ids) - 1, size - 1)]

    def _ended(self, ids: list[int]) -> list[int]:
        if ids and ids[-1] in self.codec.stop_ids:
            return ids
        require(
            self.codec.tokenizer.eos_token_id is not None, "The tokenizer has no end token to close an answer with."
        )
        return [*ids, self.codec.tokenizer.eos_token_id]

    def _turns(self, messages: list[Message], tools: Any, first: int, begun: Prompt | None = None) -> list[Example]:
        """Trains each assistant turn from `first` on as the template shows it when that turn is the last.

        Turns that look the same in a later turn's history share its example. Others, such as those whose reasoning
        the template drops later, get one of their own.
        """
        turns = [i for i in range(max(first, 1), len(messages)) if messages[i]["role"] == "assistant"]
        renderings: list[tuple[str, np.ndarray, Example]] = []
        for i in reversed([i for i in turns if messages[i].get("weight", 1)]):
            text = self.codec.render(messages[: i + 1], tools).rstrip()
            before = self.codec.render_prompt(begun if begun and i == first else messages[:i], tools)
            start = len(before if text.startswith(before) else os.path.commonprefix([before, text]))
            _check_reasoning(messages[i], text)
            closed = self.codec.ends_in_control(text)
            shared = next((known for known in renderings if closed and known[0].startswith(text)), None)
            if shared is None:
                ids, offsets = self.codec.encode_rendered(text)
                ids = ids if closed else self._ended(ids)
                ends = np.array(offsets + [len(text)] * (len(ids) - len(offsets)))
                shared = text, ends, self._fitting(Example(np.array(ids, np.int32), np.zeros(len(ids), bool)))
                renderings.append(shared)
            shared[2].trained[1:] |= (shared[1][1:] > min(start, len(text) - 1)) & (shared[1][1:] <= len(text))
        if not renderings:
            raise Dropped("There is no answer by the assistant to train on.")
        return [example for _, _, example in reversed(renderings)]

    def _fitting(self, example: Example) -> Example:
        if len(example.ids) > self.max_length:
            raise Dropped(f"It has {len(example.ids)} tokens, and max_length is {self.max_length}.")
        return example


def _without_second_tag(prompt: str, answer: str) -> str:
    return (
        answer.lstrip().removeprefix(THINK)
        if prompt.rstrip().endswith(THINK) and answer.lstrip().startswith(THINK)
        else answer
    )


def _check_reasoning(message: Message, text: str) -> None:
    inside, closed, _ = message["content"].partition("</think>")
    reasoning = message.get("reasoning_content") or (inside.rpartition(THINK)[2] if closed else "")
    # Templates trim reasoning, and control text in it is escaped, so only its first plain words are looked for.
    if (words := re.search(r"\w[\w ]{0,40}", re.sub(r"<[^>]*>|\[[^]]*]", "\n", reasoning))) and words[
        0
    ].strip() not in text:
        warnings.warn(
            "The chat template leaves out an answer's reasoning, so that part is not trained on.", stacklevel=1
        )


def _verdict(winner: Any) -> int:
    """1 if most votes are for the first answer, and -1 if for the second."""
    votes = [str(vote).strip().lower() for vote in (winner if isinstance(winner, list) else [winner])]
    require(set(votes) <= VOTES.keys(), f"'winner' must be 1 or a, 2 or b, or 0 or tie, but is {winner!r:.40}.")
    for side in (1, -1):
        if 2 * sum(VOTES[vote] == side for vote in votes) > len(votes):
            return side
    raise Dropped("Neither answer won most of the votes.")
