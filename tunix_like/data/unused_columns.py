"""Finds the columns that a job would leave unused, and refuses the job where one of them changes what a row means.

A column counts as used if its text is part of what the job reads, however it got there: by a layout, by
`prompt_template`, or by the user's own code. Whether an unused column matters goes by its name and its values.
"""

import functools
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunix_like.data.cells import as_structure
from tunix_like.data.columns import columns_flag, missing_columns
from tunix_like.data.contents import texts_in, trained_columns
from tunix_like.data.context_columns import SYSTEM_COLUMNS
from tunix_like.data.formatted import is_formatted
from tunix_like.data.implied_prompts import REPLACED_PROMPT
from tunix_like.data.layouts import question_columns
from tunix_like.data.messages import ABOUT_TRAINING
from tunix_like.data.remapping import source_columns
from tunix_like.data.rows import MOST_NAMES_SHOWN, LocatedRow, Row, is_blank, listing
from tunix_like.errors import UserError

ANY_COLUMN = "*"
MOST_ROWS_PER_COLUMN = 100

# What a model must be shown to give the answer.
INPUT_NAME = re.compile(
    r"(body|context|passage|paragraph|article|document|story|input|instruction|question|query|problem|prompt|text"
    r"|content|choice|option|table|schema|premise|hypothesis|history|dialog|dialogue|system|system_prompt|function"
    r"|chat_template_kwarg|(image|img|audio|video)_(path|file|url))s?"
)
# Another answer, or what an answer is checked with.
ANSWER_NAME = re.compile(
    r"answer|solution|respon|output|complet|target|referen|chosen|reject|generat|explan|rational|reason|think|thought"
    r"|cot\b|proof|test|code|label|truth|result"
)
REASONING_NAME = re.compile(
    r"(complex_)?(reasoning(_content)?|thinking|thoughts?|cot|chain_of_thought)"
)
VERDICT_NAME = re.compile(r"label|kto_tag|(is_)?(correct|good|desirable)")
WEIGHT_NAME = re.compile(r"(sample_|example_|loss_)?weight|loss(_mask)?")
REPLY_NAME = re.compile(
    r"(\w+_)?(answer|response|output|completion|reply|solution|target|assistant)s?"
)
CHOICE_OF_TURNS_NAME = re.compile(r"train_on(_\w+)?|\w+_to_train")
# A tokenizer makes these, and they say nothing of the loss.
TOKENIZER_MASKS = ("attention_mask", "special_tokens_mask")
IGNORED_LABEL = "-100"
NUMBER_OR_TRUTH = re.compile(r"-?\d+(\.\d+)?|true|false")
# The last word in the name of a column that says where a row came from or describes it.
BOOKKEEPING_WORDS = frozenset(
    """id ids idx index uid uuid key hash sha md5 no num number row line page unnamed url uri link path file filename
    source src origin dataset subset set split dump domain site repo name title author by user model generator version
    meta metadata info date time timestamp year at created updated added license licence citation lang language script
    count length len size tokens words chars mask perplexity ppl score quality note notes comment comments feedback
    critique""".split()
)
CLASS_WORDS = frozenset({"label", "class", "category", "intent", "sentiment", "target"})
# A URL or a path, a date, or a long hexadecimal id.
BOOKKEEPING_VALUE = re.compile(r"(\w+:/)?/\S+|\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?|[0-9a-f-]{16,}")
MEASUREMENT = re.compile(r"-?\d+\.\d+(e-?\d+)?")
TRUTH_WORDS = frozenset({"true", "false", "yes", "no"})


@dataclass
class _Column:
    """A column that the method does not read by name, with some of the rows in which it is not blank."""

    name: Any
    rows: list[LocatedRow] = field(default_factory=list)
    rows_using_it: int = 0

    @property
    def is_used(self) -> bool:
        return 2 * self.rows_using_it > len(self.rows)

    @functools.cached_property
    def texts(self) -> list[str]:
        return [" ".join(texts_in(row[self.name])) for row in self.rows]

    @property
    def is_prose(self) -> bool:
        """Whether it holds sentences that differ from row to row. Scripts such as Chinese have no spaces to count."""
        sentences = sum(
            text.count(" ") >= 4 or len(re.findall("[\u0e00-\ud7ff]", text)) >= 10
            for text in self.texts
        )
        is_text = all(isinstance(row[self.name], str) for row in self.rows)
        return (
            is_text
            and 2 * sentences >= len(self.rows)
            and 10 * len(set(self.texts)) > len(self.rows)
        )


def check_columns(rows: Sequence[LocatedRow], method: str, used: Collection[str]) -> list[Any]:
    """Returns the names of the unused columns. Raises `UserError` if the job is ambiguous without one of them."""
    rows = [
        row for row in rows if trained_columns(row, method)
    ]  # The learner says what the others lack.
    _refuse_mixed_prompts(rows)
    columns = _other_columns(rows, method, used)
    unused = [column for column in columns if not column.is_used]
    inputs = [column for column in unused if _is_input(column, method)]
    if ANY_COLUMN in used:
        return [column.name for column in inputs]

    if method == "sft":
        _refuse_idle_options(rows)
        _refuse_masks(columns)
        _refuse_lost_answers(columns)
        _refuse_labelled_text(rows, columns)
        _refuse_bad_answers(columns)
        _refuse_lost_reasoning(unused)
    elif method != "rl":
        _refuse_masks(columns)
    _refuse_weights(columns)
    if inputs:
        raise _left_out_of_prompt(inputs, rows)
    return [column.name for column in unused]


def is_bookkeeping(name: Any) -> bool:
    """Whether a column's name says that it holds an id, a source or other metadata."""
    words = _words(name)
    return not words or (words[-1] in BOOKKEEPING_WORDS and not CLASS_WORDS.intersection(words))


def _words(name: Any) -> list[str]:
    """The words of a column's name, without a number or letter at the end, as in "option_a"."""
    words = re.findall(r"[^\W\d_]+", str(name).lower())
    return words[:-1] if len(words) > 1 and len(words[-1]) == 1 else words


def _spelled(name: Any) -> str:
    return "_".join(_words(name))


def _comparable(text: str) -> str:
    return " ".join(text.lower().split())


def _other_columns(rows: Sequence[LocatedRow], method: str, used: Collection[str]) -> list[_Column]:
    columns: dict[Any, _Column] = {}
    sources = source_columns(rows[0].options) if rows and rows[0].options else set()
    for row in rows:
        read = _columns_read(row, method, used)
        read_text = None
        for name, value in row.items():
            if name in read or name in sources or is_blank(value) or _has_stand_in(row, name):
                continue
            column = columns.setdefault(name, _Column(name))
            if len(column.rows) < MOST_ROWS_PER_COLUMN:
                if read_text is None:
                    read_text = _comparable(
                        " ".join(texts_in([row[name] for name in row if name in read]))
                    )
                column.rows.append(row)
                column.rows_using_it += all(
                    _comparable(text) in read_text for text in texts_in(as_structure(value))
                )
    return list(columns.values())


def _columns_read(row: Row, method: str, used: Collection[str]) -> set[str]:
    read = {*trained_columns(row, method), *used}
    if "text" not in read:
        read.add("tools")
    if method == "reward":
        read.add("margin")
    return read


def _has_stand_in(row: LocatedRow, name: Any) -> bool:
    """Whether a layout made this column from another one, or the other from it, so that one speaks for both."""
    if name == "reward_model":
        return "answer" in row
    if name == REPLACED_PROMPT:
        return False
    if name in row.derived or (name == "messages" and "prompt" in row):
        return True
    if (lower_case := str(name).strip().lower()) != name and lower_case in row:
        return True
    return name == "completion" and any(
        row.get(other) is row[name] for other in ("output", "response", "answer")
    )


def _has_guessed_prompt(row: LocatedRow) -> bool:
    """Whether a layout made the prompt from a question, or from the start that two texts share."""
    if "prompt" not in row.derived or "messages" in row:
        return False
    return bool(question_columns(row)) or isinstance(row.get("chosen"), str)


def _is_input(column: _Column, method: str) -> bool:
    """Whether the column seems to belong in the prompt. Where the prompt is only a guess, less is enough."""
    row = column.rows[0]
    name = _spelled(column.name)
    if "prompt" not in row or trained_columns(row, method) == ["text"] or _repeats_the_row(column):
        return False
    if INPUT_NAME.fullmatch(name):
        return True
    if not _has_guessed_prompt(row) or is_bookkeeping(column.name):
        return False
    if name in ("a", "b", "c", "d", "e") or INPUT_NAME.fullmatch(name.rpartition("_")[2]):
        return True
    answer_is_guessed = method == "sft" and not (
        row.options and "completion" in row.options.columns
    )
    return column.is_prose and (answer_is_guessed or not ANSWER_NAME.search(name))


def _repeats_the_row(column: _Column) -> bool:
    """Whether it holds the question and the answer once more, as Alpaca's `text` does."""
    repeats = 0
    for row, text in zip(column.rows, column.texts, strict=True):
        asked = (
            texts_in([row[name] for name in question_columns(row)])
            or texts_in(row.get("prompt"))[-1:]
        )
        answered = texts_in(row.get("completion") or row.get("messages"))[-1:]
        whole = _comparable(text)
        repeats += bool(asked and answered) and all(
            _comparable(part) in whole for part in asked + answered
        )
    return 2 * repeats > len(column.rows)


def _refuse_mixed_prompts(rows: Sequence[LocatedRow]) -> None:
    """A system text, tools or a history turn a prompt into messages. Rows that have none must not stay plain text."""
    plain = [
        row
        for row in rows
        if isinstance(row.get("prompt"), str) and not is_formatted(row["prompt"])
    ]
    chats = [row for row in rows if isinstance(row.get("prompt"), list)]
    names = [name for name in (*SYSTEM_COLUMNS, "history") if any(name in row for row in chats)]
    if any(row.get("tools") and "messages" not in row for row in chats):
        names.append("tools")
    if not plain or not names:
        return
    if plain[0].options:
        remedy = f"Give --chat true for all to go through it, or {columns_flag(plain[0], {names[0]: []})} for none."
    else:
        remedy = "Make every prompt a list of messages, or remove that column."
    raise UserError(
        f"{plain[0].where}: The prompt would be plain text, while rows with {names[0]!r} go through the chat template. "
        + remedy
    )


def _refuse_idle_options(rows: Sequence[LocatedRow]) -> None:
    """A column that the user made with `columns` or `prompt_template` must be what SFT trains on."""
    for row in rows:
        trained = trained_columns(row, "sft")
        if row.options is None:
            return
        made_half = row.options.sets_prompt or row.options.columns.get("completion")
        if made_half and "prompt" not in trained:
            if trained == ["text"]:
                raise UserError(f"{row.where}: {missing_columns(row, 'prompt', 'completion')}")
            last_message = "conversations.-1" if "messages" in row.derived else "messages.-1"
            raise UserError(
                f"{row.where}: The messages would be trained on, and not the prompt that was asked for. Do without "
                f"it, or to train on the last message after it, give {columns_flag(row, {'completion': last_message})}."
            )
        if row.options.columns.get("text") and trained != ["text"]:
            given = (
                [name for name in trained if name not in row.derived]
                or question_columns(row)
                or ["conversations"]
            )
            flag = columns_flag(row, {name: [] for name in given})
            raise UserError(
                f"{row.where}: Other columns would be trained on in place of 'text'. So give {flag}."
            )


def _refuse_labelled_text(rows: Sequence[LocatedRow], columns: Sequence[_Column]) -> None:
    """Plain text beside a label or a second text is more likely a task than a corpus."""
    beside_text = [
        column for column in columns if trained_columns(column.rows[0], "sft") == ["text"]
    ]
    telling = [column for column in beside_text if not _describes_a_corpus(column, len(rows))]
    if not telling or any(column.is_used and column.is_prose for column in telling):
        return  # In the second case, the user wrote `text` from the other columns.
    row = telling[0].rows[0]
    name = telling[0].name
    if INPUT_NAME.fullmatch(_spelled(name)):
        mapping = {"prompt": name, "completion": "text"}
    else:
        mapping = {"prompt": "text", "completion": name}
    remedy = f"To learn {mapping['completion']!r} from {mapping['prompt']!r}, "
    if row.options and isinstance(row[name], str | int | float):
        remedy += f"give {columns_flag(row, mapping)}."
    else:
        remedy += "put them into 'completion' and 'prompt' as text."
    raise _ambiguous(telling, "would go unused, and 'text' be trained on as plain text", remedy)


def _describes_a_corpus(column: _Column, row_count: int) -> bool:
    if is_bookkeeping(column.name) or all(
        BOOKKEEPING_VALUE.fullmatch(text) for text in column.texts
    ):
        return True
    words = _words(column.name)
    if (
        CLASS_WORDS.intersection(words)
        or INPUT_NAME.fullmatch(_spelled(column.name))
        or ANSWER_NAME.match(words[-1])
    ):
        return False
    is_constant = len(set(column.texts)) == 1 and row_count > 1
    is_id = len(set(column.texts)) == len(column.texts) > 2 and all(
        map(_could_be_an_id, column.texts)
    )
    is_measurement = all(MEASUREMENT.fullmatch(text) for text in column.texts)
    is_object = all(isinstance(row[column.name], Mapping) for row in column.rows)
    return is_constant or is_id or is_measurement or is_object


def _could_be_an_id(text: str) -> bool:
    return " " not in text and any(map(str.isdigit, text))


def _refuse_bad_answers(columns: Sequence[_Column]) -> None:
    """SFT would imitate the answers that data for KTO marks as bad."""
    for column in columns:
        if not VERDICT_NAME.fullmatch(_spelled(column.name)) or "prompt" not in column.rows[0]:
            continue
        verdicts = {text.lower().removesuffix(".0") for text in column.texts}
        answers = {
            " ".join(texts_in(row.get("completion") or row.get("messages"))).lower()
            for row in column.rows
        }
        # In data for classification, the label is the answer, or else numbers one of two answers.
        marks_as_false = (
            verdicts <= TRUTH_WORDS and verdicts & {"false", "no"} and not answers <= TRUTH_WORDS
        )
        marks_as_zero = verdicts <= {"0", "1"} and "0" in verdicts and len(answers) > 2
        if marks_as_false or marks_as_zero:
            remedy = "Remove those rows, or train with KTO."
            raise _ambiguous(
                [column],
                "marks some answers as bad, but they would be learned like the others",
                remedy,
            )


def _refuse_lost_reasoning(unused: Sequence[_Column]) -> None:
    for column in unused:
        if REASONING_NAME.fullmatch(_spelled(column.name)) and not _repeats_the_row(column):
            remedy = "To train on it, put it into the answer, or into the assistant's message as 'reasoning_content'."
            raise _ambiguous([column], "would not be trained on", remedy)


def _refuse_lost_answers(columns: Sequence[_Column]) -> None:
    """Messages that end in a question may have their answer in a column that no layout knows."""
    for column in columns:
        unanswered = [
            row
            for row in column.rows
            if trained_columns(row, "sft") == ["messages"]
            and row["messages"]
            and row["messages"][-1]["role"] != "assistant"
        ]
        if REPLY_NAME.fullmatch(_spelled(column.name)) and 2 * len(unanswered) > len(column.rows):
            row = unanswered[0]
            remedy = "To train on it, put it into 'completion' as text."
            if row.options and isinstance(row[column.name], str | int | float):
                remedy = f"To train on it, give {columns_flag(row, {'completion': column.name})}."
            raise _ambiguous(
                [column], "seems to answer the last message, but would not be trained on", remedy
            )


def _refuse_masks(columns: Sequence[_Column]) -> None:
    for column in columns:
        if any(_is_loss_mask(column.name, row[column.name]) for row in column.rows):
            remedy = (
                """Put what is not trained on into 'prompt' and the rest into 'completion', or give "weight": 0 to """
                "each message that is not trained on."
            )
            raise _ambiguous([column], "says what to train on, but would go unused", remedy)


def _is_loss_mask(name: Any, value: Any) -> bool:
    """Whether a field picks the tokens or the turns that are trained on."""
    name = _spelled(name)
    if CHOICE_OF_TURNS_NAME.fullmatch(name):
        return True
    is_labels = name.endswith(("label", "labels", "label_ids", "target_ids"))
    if not (is_labels or ABOUT_TRAINING.search(name)) or name.endswith(TOKENIZER_MASKS):
        return False
    items = as_structure(value)
    if not isinstance(items, list | tuple):
        return False
    marks = {text.lower().removesuffix(".0") for text in texts_in(items)}
    if is_labels:
        return IGNORED_LABEL in marks
    return all(map(NUMBER_OR_TRUTH.fullmatch, marks)) and not marks <= {"1", "true"}


def _refuse_weights(columns: Sequence[_Column]) -> None:
    for column in columns:
        if not WEIGHT_NAME.fullmatch(str(column.name).lower()):
            continue
        weights = {text.lower().removesuffix(".0") for text in column.texts}
        is_uniform = len(weights) == 1 and not weights & {"0", "false"}
        if not is_uniform and (not column.is_used or weights <= {"0", "1"}):
            remedy = (
                "Remove the rows that should not count, and repeat those that should count more."
            )
            raise _ambiguous(
                [column], "would go unused, since every row has the same weight", remedy
            )


def _left_out_of_prompt(inputs: Sequence[_Column], rows: Sequence[LocatedRow]) -> UserError:
    flags = _flags_that_add([column.name for column in inputs], inputs[0].rows[0], rows)
    remedy = (
        f"To show that to the model, give {flags}."
        if flags
        else "Put that into the prompt or the answer."
    )
    return _ambiguous(inputs, "would go unused, and the model would never see it", remedy)


def _flags_that_add(
    names: Sequence[str], row: LocatedRow, rows: Sequence[LocatedRow]
) -> str | None:
    """Flags that put these columns into the prompt, if there are any that suit all the rows."""
    if row.options is None or len(names) > MOST_NAMES_SHOWN:
        return None
    if any(other.get(name) is None for other in rows for name in names):
        return None
    if not all(name.isprintable() and not set(name) & set("{}") for name in names):
        return None
    added = " ".join(f"{name}: {{{name}}}" for name in names)
    if not _has_guessed_prompt(row):
        is_text = isinstance(row["prompt"], str) and "prompt" not in row.derived
        template = row.options.prompt_template or ("{prompt}" if is_text else None)
        return template and f"--prompt_template {shlex.quote(f'{added} {template}')}"
    if not question_columns(row):
        return columns_flag(row, {"prompt": names[0]})
    if len(names) == 1 and isinstance(row[names[0]], str) and "context" not in row:
        return columns_flag(row, {"context": names[0]})
    question = " ".join(f"{{{name}}}" for name in question_columns(row))
    flags = f"--chat true --prompt_template {shlex.quote(f'{question} {added}')}"
    answers = [
        name
        for name in ("output", "response", "answer")
        if name in row and row[name] is row.get("completion")
    ]
    return f"{flags} {columns_flag(row, {'completion': answers[0]})}" if answers else flags


def _ambiguous(columns: Sequence[_Column], consequence: str, remedy: str) -> UserError:
    row = columns[0].rows[0]
    names = [column.name for column in columns]
    subject = (
        f"The column {listing(names)}"
        if len(names) == 1
        else f"Each of the columns {listing(names)}"
    )
    if row.options is None:
        leave_out = "remove it from the rows."
    else:
        flag = columns_flag(row, {name: [] for name in names[:MOST_NAMES_SHOWN]})
        leave_out = f"give {flag}. (In Python, data.read takes these flags as arguments.)"
    return UserError(
        f"{row.where}: {subject} {consequence}. {remedy} To train without it, {leave_out}"
    )
