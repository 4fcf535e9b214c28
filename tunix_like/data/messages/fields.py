"""Reads a message's optional fields: its loss weight and its reasoning.

A field that seems to affect training in a way that we don't implement is refused, since ignoring
it would silently train on something else than the data's author meant.
"""

import re
from collections.abc import Mapping
from typing import Any

from tunix_like.data.contents import as_text
from tunix_like.data.reasoning import REASONING_FIELDS
from tunix_like.errors import UserError

Fields = dict[str, Any]

# Other trainers use these fields to say whether a message is trained on. All become `weight`.
TRAINED_IF_TRUE = (
    "weight",
    "loss",
    "loss_mask",
    "loss_weight",
    "loss_scale",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "learn",
)
TRAINED_IF_FALSE = ("masked",)
TRUTH_VALUES = {
    "true": True,
    "1": True,
    "1.0": True,
    "yes": True,
    "false": False,
    "0": False,
    "0.0": False,
    "no": False,
}

# Names of fields that we don't know, but that can't safely be ignored.
ABOUT_TRAINING = re.compile(r"(?<![a-z])(loss|train|mask|weight|learn|ignore|skip|supervis)")
ABOUT_REASONING = re.compile(
    r"(reasoning|thinking|thought|analysis)s?(_(content|text|details|blocks))?"
)
ABOUT_MEDIA = re.compile(r"(image|audio|video|file|attachment)s?(_urls?)?")


def lower_case_fields(message: Mapping[str, Any]) -> Fields:
    """Returns the fields that are not null, with their names in lower case."""
    return {str(key).lower(): value for key, value in message.items() if value is not None}


def pop_reasoning(fields: Fields) -> str:
    """Removes the reasoning from `fields`, under any of its names, and returns it or ""."""
    texts = {}
    for name in REASONING_FIELDS:
        if name in fields:
            texts[name] = as_text(fields.pop(name), name)

    distinct = {text for text in texts.values() if text.strip()}
    if len(distinct) > 1:
        names = " and ".join(map(repr, texts))
        raise UserError(f"A message's {names} differ. Keep one of them.")
    return distinct.pop() if distinct else ""


def pop_weight(fields: Fields) -> int | None:
    """Removes the fields that say whether a message is trained on.

    Returns:
        1 if they say that it is, 0 if they say that it is not, and None if there are none.
    """
    is_trained = {}
    for name in (*TRAINED_IF_TRUE, *TRAINED_IF_FALSE):
        if name not in fields:
            continue
        value = fields.pop(name)
        truth = TRUTH_VALUES.get(str(value).strip().lower())
        if truth is None:
            raise UserError(
                f"A message's {name!r} is {value!r:.40}. "
                "A message is trained on whole or not at all, so give 1 or 0."
            )
        is_trained[name] = truth if name in TRAINED_IF_TRUE else not truth

    if not is_trained:
        return None
    if len(set(is_trained.values())) > 1:
        names = " and ".join(map(repr, is_trained))
        raise UserError(f"A message's {names} disagree on whether it is trained on.")
    return 1 if all(is_trained.values()) else 0


def weight_of_parts(parts: list[Mapping[str, Any]], role: str) -> int | None:
    """Returns the weight on which the parts of a content agree, or None if none has a weight."""
    weights = set()
    for part in parts:
        fields = lower_case_fields(part)
        weights.add(pop_weight(fields))
        refuse_unknown_fields(fields, has_reasoning=False)
    if 0 not in weights:
        return 1 if 1 in weights else None

    # An assistant's part that has no weight is trained on by default.
    some_are_trained = 1 in weights or (role == "assistant" and None in weights)
    if some_are_trained:
        raise UserError(
            "Only some parts of a message are marked as trained on, but a message is trained on "
            "whole or not at all. Remove the marks. To train only the end of an answer, put its "
            "start last in 'prompt', as the assistant's."
        )
    return 0


def refuse_unknown_fields(fields: Mapping[str, object], has_reasoning: bool) -> None:
    """Raises `UserError` for a leftover field about media, the loss, reasoning or tool results."""
    for name, value in fields.items():
        if isinstance(value, str | list | Mapping) and not value:
            continue
        if ABOUT_MEDIA.fullmatch(name):
            raise UserError(f"A message has {name!r}. Only text can be trained on.")
        if ABOUT_TRAINING.search(name):
            raise UserError(
                f"A message has the field {name!r}, which is not known. Remove it. "
                'To keep a message from being trained on, give it "weight": 0.'
            )
        if not has_reasoning and ABOUT_REASONING.fullmatch(name):
            raise UserError(
                f"A message has the field {name!r}, which is not known. "
                "Remove it, or give its text as 'reasoning'."
            )
        if name == "tool_responses":
            raise UserError(
                "A message has 'tool_responses'. "
                "Give each result as a message of its own, with the role 'tool'."
            )
