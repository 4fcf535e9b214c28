"""Reads the judgements in a row: votes between two answers, and labels that mark an answer bad."""

from typing import Any

from tunix_like.data.messages.fields import TRUTH_VALUES
from tunix_like.errors import UserError

# The column that each vote is for. A tie is for neither.
VOTES = {
    "1": "answer_a",
    "a": "answer_a",
    "model_a": "answer_a",
    "2": "answer_b",
    "b": "answer_b",
    "model_b": "answer_b",
    "0": None,
    "tie": None,
}


def rank_by_votes(winner: object) -> tuple[str, str] | None:
    """Returns the columns of the better and the worse answer, or None if neither has a majority.

    Args:
        winner: One vote, or a list of votes.
    """
    cells = winner if isinstance(winner, list) else [winner]
    votes = [str(cell).strip().lower() for cell in cells]
    if not all(vote in VOTES for vote in votes):
        raise UserError(f"'winner' must be 1 or a, 2 or b, or 0 or tie, but is {winner!r:.40}.")

    choices = [VOTES[vote] for vote in votes]
    if choices.count("answer_a") > len(choices) / 2:
        return "answer_a", "answer_b"
    if choices.count("answer_b") > len(choices) / 2:
        return "answer_b", "answer_a"
    return None


def is_desirable(label: object) -> bool:
    """Returns the truth value of a row's `label`, as KTO reads it."""
    truth = TRUTH_VALUES.get(str(label).strip().lower())
    if truth is None:
        raise UserError(f"'label' must be true or false, but is {label!r:.40}.")
    return truth


def mask_bad_answers(answer: object) -> Any:
    """Gives weight 0 to each message whose `label` is false. A string is returned as it is.

    Preference methods learn from bad answers, but SFT must not imitate them.
    """
    if not isinstance(answer, list):
        return answer
    messages = []
    for message in answer:
        is_bad = TRUTH_VALUES.get(str(message.get("label")).lower()) is False
        messages.append({**message, "weight": 0} if is_bad else message)
    return messages
