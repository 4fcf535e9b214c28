"""Refuses columns that weight or mask the loss, since training would ignore them."""

import re
from collections.abc import Iterable, Sequence

from tunix_like.data.contents import texts_in
from tunix_like.data.layouts.cells import as_structure
from tunix_like.data.messages.fields import ABOUT_TRAINING
from tunix_like.data.unused_columns.extra_columns import ExtraColumn, unused_columns_error

WEIGHT_NAME = re.compile(r"(sample_|example_|loss_)?weight|loss(_mask)?")
CHOICE_OF_TURNS_NAME = re.compile(r"train_on(_\w+)?|\w+_to_train")
TOKEN_LABELS_SUFFIXES = ("label", "labels", "label_ids", "target_ids")
# A tokenizer makes these masks, and they say nothing of the loss.
TOKENIZER_MASKS = ("attention_mask", "special_tokens_mask")
# In transformers, a token with this label is left out of the loss.
IGNORED_LABEL = "-100"
NUMBER_OR_BOOLEAN = re.compile(r"-?\d+(\.\d+)?|true|false")


def distinct_values(texts: Iterable[str]) -> set[str]:
    """Returns the texts in lower case, with whole numbers such as "1.0" written as "1"."""
    return {text.lower().removesuffix(".0") for text in texts}


def refuse_loss_masks(columns: Sequence[ExtraColumn]) -> None:
    """Refuses a column that picks the tokens or the turns to train on."""
    for column in columns:
        name = column.snake_name
        if any(_is_loss_mask(name, row[column.name]) for row in column.rows):
            raise unused_columns_error(
                [column],
                problem="says what to train on, but would go unused",
                remedy="Put what is not trained on into 'prompt' and the rest into 'completion', "
                'or give "weight": 0 to each message that is not trained on.',
            )


def _is_loss_mask(snake_name: str, value: object) -> bool:
    if CHOICE_OF_TURNS_NAME.fullmatch(snake_name):
        return True
    if snake_name.endswith(TOKENIZER_MASKS):
        return False
    is_token_labels = snake_name.endswith(TOKEN_LABELS_SUFFIXES)
    if not is_token_labels and not ABOUT_TRAINING.search(snake_name):
        return False

    items = as_structure(value)
    if not isinstance(items, list | tuple):
        return False
    marks = distinct_values(texts_in(items))
    if is_token_labels:
        return IGNORED_LABEL in marks
    trains_everything = marks <= {"1", "true"}
    return not trains_everything and all(map(NUMBER_OR_BOOLEAN.fullmatch, marks))


def refuse_row_weights(columns: Sequence[ExtraColumn]) -> None:
    """Refuses a column that gives rows different weights, or a weight of zero."""
    for column in columns:
        if not WEIGHT_NAME.fullmatch(str(column.name).lower()):
            continue
        weights = distinct_values(column.texts)
        is_uniform = len(weights) == 1 and weights.isdisjoint({"0", "false"})
        # A weight in kilograms may be part of the prompt. A 0 or a 1 occurs there by chance.
        is_in_trained_text = column.is_used and not weights <= {"0", "1"}
        if not is_uniform and not is_in_trained_text:
            raise unused_columns_error(
                [column],
                problem="would go unused, since every row has the same weight",
                remedy="Remove the rows that should not count, "
                "and repeat those that should count more.",
            )
