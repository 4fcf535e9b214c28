"""Shows rows exactly as a model will see them, for `tunix-like inspect`."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tunix_like.data.chat.examples import Example, ExampleBuilder, RowDropped
from tunix_like.data.columns import prompt_of
from tunix_like.data.order import row_at
from tunix_like.data.review import review
from tunix_like.data.rows import Row, Rows, blaming
from tunix_like.data.unused_columns import ANY_COLUMN
from tunix_like.errors import UserError, printable


def lines(rows: Rows, examples: ExampleBuilder, method: str | None, show: int) -> Iterator[str]:
    """Yields the report: the first rows, the dropped rows, the lengths, and the review.

    Args:
        rows: The data set. All of it is tokenized.
        examples: Tokenizes a row as training would.
        method: "sft", "dpo", "kto" or "rl". By default it is guessed from the first row.
        show: How many rows to print with their trained tokens marked.
    """
    method = method or _guess_method(row_at(rows, 0))
    yield f"Rows as {method} sees them. Trained tokens are between ⟦ and ⟧."

    longest_lengths = []
    trained_counts = []
    dropped_count = 0
    for index in range(len(rows)):
        row = row_at(rows, index)
        try:
            with blaming(row.where):
                sequences = _tokenize(row, examples, method)
        except RowDropped as reason:
            dropped_count += 1
            yield f"RowDropped {reason}"
            continue
        longest_lengths.append(max(len(example.ids) for example in sequences))
        trained_counts.append(sum(example.trained.sum() for example in sequences))
        if len(longest_lengths) <= show:
            for example in sequences:
                text = printable(marked(example, examples))
                yield f"\n── {row.where} ({len(example.ids)} tokens) ──\n{text}\n"

    yield f"{len(rows)} rows, of which {dropped_count} would be dropped."
    if longest_lengths:
        yield f"Tokens in a row's longest sequence: {_summary(longest_lengths)}."
        yield f"Trained tokens in a row: {_summary(trained_counts)}."

    # No reward functions are known here, so in RL they may read any column.
    used = [ANY_COLUMN] if method == "rl" else []
    try:
        yield from review(rows, None, method, used)
    except UserError as error:
        yield f"Training would stop: {error}"


def marked(example: Example, examples: ExampleBuilder) -> str:
    """Returns the example's text, with each run of trained tokens between ⟦ and ⟧."""
    codec = examples.codec
    ids = example.ids.tolist()
    pieces = []
    start = 0
    for is_trained, run in itertools.groupby(example.trained):
        end = start + len(list(run))
        # Decoded after the token before it, a piece keeps a leading space that it would lose alone.
        context_start = max(start - 1, 0)
        context = codec.decode(ids[context_start:start], keep_control=True)
        with_context = codec.decode(ids[context_start:end], keep_control=True)
        piece = with_context[len(context) :]
        pieces.append(f"⟦{piece}⟧" if is_trained else piece)
        start = end
    return "".join(pieces)


def _summary(counts: Sequence[int]) -> str:
    least, median, p95, most = np.percentile(counts, [0, 50, 95, 100]).round().astype(int)
    return f"least {least}, median {median}, 95th percentile {p95}, most {most}"


def _guess_method(row: Row) -> str:
    if "chosen" in row or "winner" in row:
        return "dpo"
    if "label" in row and "completion" in row:
        return "kto"
    if "prompt" in row and "completion" not in row and "messages" not in row:
        return "rl"
    return "sft"


def _tokenize(row: Row, examples: ExampleBuilder, method: str) -> list[Example]:
    """Returns the sequences that `method` makes of a row."""
    if method == "rl":
        prompt_ids = examples.codec.encode_prompt(prompt_of(row), row.get("tools"))
        return [Example.from_prompt_and_answer(prompt_ids, [])]
    if method == "kto":
        return [example for example, _ in examples.labelled(row)]
    if method == "dpo":
        return examples.pair(row)
    return examples.supervised(row)
