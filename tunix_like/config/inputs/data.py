"""The flags that name data, and say how it is read."""

from dataclasses import dataclass, field

# A file, a task or a dataset by name, or aligned text files by the column that each one fills.
Source = dict[str, str] | str


@dataclass(slots=True, kw_only=True)
class DataArguments:
    """Choose the data, and how its columns are read.

    Args:
        data: Give a file, a built-in task (sums or gsm8k, with :test for the held-out split), a
            Hugging Face dataset as hf:NAME[:CONFIG][@SPLIT], or aligned text files as
            {"source": "en.txt", "reference": "de.txt"}. Repeat the flag for several sources.
        columns: Say which of your columns holds what, as in {"prompt": "question"}. To leave a
            column out, give it an empty list, as in {"category": []}.
        prompt_template: Build each prompt from the row's columns, as in "Translate into German:
            {source}".
        chat: Turn this on to treat a prompt that is a plain string as a user's message, so that it
            goes through the model's chat template.
    """

    data: list[Source] | Source
    columns: dict[str, list[str] | str] = field(default_factory=dict)
    prompt_template: str | None = None
    chat: bool = False


@dataclass(slots=True, kw_only=True)
class TrainingData(DataArguments):
    """Choose the data to train and evaluate on, and how its columns are read.

    Args:
        eval_data: Give held-out rows to evaluate on during training, in any form that --data takes.
    """

    eval_data: list[Source] | Source | None = None
