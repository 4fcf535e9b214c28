"""What a command loads: the model, the data and the rewards."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(slots=True, kw_only=True)
class ModelArguments:
    """The model.

    Args:
        model: A hub id or a folder.
        mesh: Sizes of the axes data, fsdp and tp, such as {"fsdp": 4, "tp": 2}. The default is FSDP over all devices.
        compute_dtype: The default is bfloat16 on accelerators and float32 on a CPU.
    """

    model: str
    mesh: dict[str, int] | None = None
    compute_dtype: Literal["float32", "bfloat16"] | None = None


@dataclass(slots=True, kw_only=True)
class DataArguments:
    """The data.

    Args:
        data: A file, a built-in task (sums, gsm8k; add :test for the held-out split), hf:NAME[:CONFIG][@SPLIT], or
            aligned text files such as {"prompt": "source.txt", "answer": "reference.txt"}.
        columns: New names for columns, such as {"prompt": "question"}.
        chat: Whether a prompt that is a string becomes a user's message, to go through the chat template.
    """

    data: dict[str, str] | str
    columns: dict[str, list[str] | str] = field(default_factory=dict)
    chat: bool = False


@dataclass(slots=True, kw_only=True)
class TrainingData(DataArguments):
    """The data.

    Args:
        eval_data: Held-out rows, given as `data` is.
    """

    eval_data: dict[str, str] | str | None = None


@dataclass(slots=True, kw_only=True)
class RLArguments:
    """Rewards and roles.

    Args:
        reward: A registered name or file.py:function, or a list of them.
        reference: The model that the KL penalty pulls toward. The default is the starting model.
    """

    reward: list[str] | str
    reference: str | None = None


@dataclass(slots=True, kw_only=True)
class GenerateArguments(DataArguments):
    """What to complete.

    Args:
        prompt: One question, asked through the chat template if the model has one. Give this or `data`.
        output: A new file for the results, as JSON Lines. The default is standard output.
        seed: Decides the samples.
    """

    data: dict[str, str] | str | None = None  # type: ignore[assignment]
    prompt: str | None = None
    output: str | None = None
    seed: int = 0
