"""Shows rows exactly as a model will see them."""

import itertools
from collections.abc import Iterator

import numpy as np

from tunix_like.data.chat.examples import Dropped, Example, Examples
from tunix_like.data.columns import prompt_of
from tunix_like.data.order import row_at
from tunix_like.data.review import review
from tunix_like.data.rows import Row, Rows, blaming
from tunix_like.data.unused_columns import ANY_COLUMN
from tunix_like.errors import UserError, printable


def lines(rows: Rows, examples: Examples, method: str | None, show: int) -> Iterator[str]:
    """The first rows with their trained tokens marked, those that would be dropped, the lengths and the review."""
    method = method or _guess(row_at(rows, 0))
    yield f"Rows as {method} sees them. Trained tokens are between ⟦ and ⟧."
    lengths = []
    trained = []
    dropped = 0
    for i in range(len(rows)):
        row = row_at(rows, i)
        try:
            with blaming(row.where):
                made = _examples(row, examples, method)
        except Dropped as reason:
            dropped += 1
            yield f"Dropped {reason}"
            continue
        lengths.append(max(len(example.ids) for example in made))
        trained.append(sum(example.trained.sum() for example in made))
        for example in made if len(lengths) <= show else ():
            yield f"\n── {row.where} ({len(example.ids)} tokens) ──\n{printable(marked(example, examples))}\n"
    yield f"{len(rows)} rows, of which {dropped} would be dropped."
    for name, values in (
        ("Tokens in a row's longest sequence", lengths),
        ("Trained tokens in a row", trained),
    ):
        if values:
            least, median, most_but_few, most = (
                np.percentile(values, [0, 50, 95, 100]).round().astype(int)
            )
            yield f"{name}: least {least}, median {median}, 95th percentile {most_but_few}, most {most}."
    try:  # which columns the rewards of RL would read is not known here
        yield from review(rows, None, method, [ANY_COLUMN] if method == "rl" else [])
    except UserError as error:
        yield f"Training would stop: {error}"


def marked(example: Example, examples: Examples) -> str:
    """The example's text, with each run of trained tokens between ⟦ and ⟧."""
    ids = example.ids.tolist()
    text = ""
    end = 0
    for is_trained, run in itertools.groupby(example.trained):
        start, end = end, end + len(list(run))
        # Decoded after its neighbour, a piece keeps a leading space that it would lose alone.
        before = examples.codec.decode(ids[max(start - 1, 0) : start], keep_control=True)
        piece = examples.codec.decode(ids[max(start - 1, 0) : end], keep_control=True)[
            len(before) :
        ]
        text += f"⟦{piece}⟧" if is_trained else piece
    return text


def _guess(row: Row) -> str:
    if "chosen" in row or "winner" in row:
        return "dpo"
    if "label" in row and "completion" in row:
        return "kto"
    return "rl" if "prompt" in row and "completion" not in row and "messages" not in row else "sft"


def _examples(row: Row, examples: Examples, method: str) -> list[Example]:
    if method == "rl":
        return [Example.after(examples.codec.encode_prompt(prompt_of(row), row.get("tools")), [])]
    if method == "kto":
        return [example for example, _ in examples.labelled(row)]
    return examples.pair(row) if method == "dpo" else examples.supervised(row)
