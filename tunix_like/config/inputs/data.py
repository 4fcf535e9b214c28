"""The flags that name data, and say how it is read."""

import dataclasses
import difflib
from dataclasses import dataclass, field
from typing import Any

from tunix_like.errors import UserError, require

# A path, a task or a dataset by name; aligned text files by the column that each one fills; or the
# fields of a `SourceArguments`. With `Any` for its values, the parser would read texts as YAML,
# and with `list`, a repeated flag would put each text into one.
Source = dict[str, str | bool | float | dict[str, str | tuple[str, ...]] | None] | str


@dataclass(slots=True, kw_only=True)
class DataArguments:
    """Choose the data, and how its columns are read.

    Args:
        data: Give a file, a folder or a glob (also at gs://, and with @NAME for a split or a
            sheet), a built-in task (sums or gsm8k, with :test for the held-out split), a Hugging
            Face dataset as hf:NAME[:CONFIG][@SPLIT], or aligned text files as
            {"source": "en.txt", "reference": "de.txt"}. Repeat the flag for several sources. To
            give one a weight, or its own value of a flag below, write
            {"path": "a.jsonl", "weight": 3}.
        columns: Say which of your columns holds what, as in {"prompt": "question"}. To leave a
            column out, give it an empty list, as in {"category": []}.
        prompt_template: Build each prompt from the row's columns, as in "Translate into German:
            {source}".
        chat: Turn this on to treat a prompt that is a plain string as a user's message, so that it
            goes through the model's chat template.
        system_prompt: Give the system message for each row that has none of its own. A prompt that
            is a plain string then becomes a user's message.
        streaming: Turn this on to read hub datasets while training, and not download them first.
            Training then needs max_steps, unless the split is cut short as in @train[:100000].
    """

    data: list[Source] | Source
    columns: dict[str, list[str] | str] = field(default_factory=dict)
    prompt_template: str | None = None
    chat: bool = False
    system_prompt: str | None = None
    streaming: bool = False


@dataclass(slots=True, kw_only=True)
class TrainingData(DataArguments):
    """Choose the data to train and evaluate on, and how its columns are read.

    Args:
        eval_data: Give held-out rows to evaluate on during training, in any form that --data takes.
        eval_fraction: Hold out about this share of --data, such as 0.05, in place of --eval_data.
            Rows with the same prompt stay on one side, and every run holds out the same ones.
    """

    eval_data: list[Source] | Source | None = None
    eval_fraction: float | None = None

    def __post_init__(self) -> None:
        if self.eval_fraction is not None:
            require(not self.eval_data, "Give either --eval_data or --eval_fraction, not both.")
            require(
                0 < self.eval_fraction < 1,
                f"eval_fraction must be between 0 and 1, but is {self.eval_fraction}.",
            )


@dataclass(slots=True, kw_only=True)
class SourceArguments:
    """One source of `--data`. A field that is None takes the value of the flag with its name.

    Attributes:
        path: What `--data` takes by itself.
        weight: The source's share of the rows, beside the weights of the others.
    """

    path: dict[str, str] | str
    weight: float | None = None
    columns: dict[str, str | tuple[str, ...]] | None = None
    prompt_template: str | None = None
    chat: bool | None = None
    system_prompt: str | None = None
    streaming: bool | None = None

    @classmethod
    def of(cls, source: Source) -> "SourceArguments":
        """Reads one value of `--data`. A mapping without "path" names aligned text files."""
        if isinstance(source, str):
            return cls(path=source)
        if "path" not in source:
            require(
                _is_path(source),
                f'The source {source} needs a "path", as in {{"path": "a.jsonl", "weight": 3}}.',
            )
            return cls(path={column: str(path) for column, path in source.items()})

        names = [field.name for field in dataclasses.fields(cls)]
        for name, value in source.items():
            if name not in names:
                similar = difflib.get_close_matches(name, names, n=1)
                hint = (
                    f"Did you mean {similar[0]!r}?" if similar else f"It has: {', '.join(names)}."
                )
                raise UserError(f"A source has no setting {name!r}. {hint}")
            is_valid, expected = FIELD_CHECKS[name]
            require(
                is_valid(value) or (value is None and name != "path"),
                f"A source's {name!r} must be {expected}, but is {value!r:.60}.",
            )
        checked: dict[str, Any] = source
        return cls(**checked)


def _is_path(value: object) -> bool:
    paths = list(value.values()) if isinstance(value, dict) else [value]
    return bool(paths) and all(isinstance(path, str) for path in paths)


def _is_columns(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    lists = [item if isinstance(item, list | tuple) else [item] for item in value.values()]
    return all(isinstance(name, str) for names in (value, *lists) for name in names)


# For each field of a source, a test of its value and what that test expects.
FIELD_CHECKS: dict[str, tuple[Any, str]] = {
    "path": (_is_path, "a path, or aligned text files by column"),
    "weight": (lambda value: isinstance(value, int | float), "a number"),
    "columns": (_is_columns, 'a mapping such as {"prompt": "question"}'),
    "prompt_template": (lambda value: isinstance(value, str), "text"),
    "chat": (lambda value: isinstance(value, bool), "true or false"),
    "system_prompt": (lambda value: isinstance(value, str), "text"),
    "streaming": (lambda value: isinstance(value, bool), "true or false"),
}
