"""The flags of single commands, and of other ways to run a command."""

from dataclasses import dataclass, field
from typing import Literal

from tunix_like.config.inputs.data import DataArguments, Source


@dataclass(slots=True, kw_only=True)
class ExportArguments:
    """Choose where and how the model is written.

    Args:
        output_dir: Give the folder to write the model to, which may be a gs:// path.
        dtype: Convert every weight to this type. By default no weight is rounded.
        merge: Set this to false to write a LoRA adapter by itself, and not merged into its base
            model.
        push_to_hub: Also upload it to this repository on the Hugging Face Hub, such as
            you/my-model. It is private.
        hub_public: Upload to a public repository.
    """

    output_dir: str
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    merge: bool = True
    push_to_hub: str | None = None
    hub_public: bool = False


@dataclass(slots=True, kw_only=True)
class InspectArguments:
    """Choose what to show.

    Args:
        model: Give the hub id or folder of the model whose tokenizer and chat template to use. Its
            weights are not read.
        base_model: If the model is an adapter, give its base in place of the one that it names.
        chat_template: Give the chat template that training will be given.
        added_tokens: List the new tokens that training will be given.
        method: Show the rows as this training method would see them. By default the method is
            inferred from the columns.
        show: Set how many rows are printed.
    """

    model: str
    base_model: str | None = None
    chat_template: str | None = None
    added_tokens: list[str] = field(default_factory=list)
    method: Literal["sft", "dpo", "kto", "rl"] | None = None
    show: int = 3


@dataclass(slots=True, kw_only=True)
class GenerateArguments(DataArguments):
    """Choose the prompts to complete, and where the completions go.

    Args:
        prompt: Give one prompt in place of --data. It goes through the chat template if the model
            has one.
        output: Name a new file to write the results to, as JSON Lines. By default they are printed.
        seed: Change this seed to draw different samples.
    """

    data: list[Source] | Source | None = None  # type: ignore[assignment]
    prompt: str | None = None
    output: str | None = None
    seed: int = 0


@dataclass(slots=True, kw_only=True)
class ProfileArguments:
    """Find out where the time goes.

    Args:
        profile: Turn this on to print where the time went, and to write a trace to the current
            folder.
    """

    profile: bool = False


@dataclass(slots=True, kw_only=True)
class DryRunArguments:
    """Find out whether a job fits some devices, without having them.

    Args:
        dry_run: Name the devices to plan for, such as h100:8 or t4. The job is compiled for them
            without its weights, and nothing is trained. The command prints whether the job fits and
            how fast it would run, and writes plan.json to --output_dir.
    """

    dry_run: str | None = None


@dataclass(slots=True, kw_only=True)
class ReportArguments:
    """Choose the runs to show, and where the page goes.

    Args:
        runs: Give the output folder of one run, or of several to compare them.
        output: Name the HTML file to write. The default is report.html, in the run's folder for one
            run, and in the current folder for several.
    """

    runs: list[str]
    output: str | None = None
