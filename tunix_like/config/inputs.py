"""What a command loads: the model, the data and the rewards."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tunix_like.config.lora import LoRAConfig

Source = dict[str, str] | str


@dataclass(slots=True, kw_only=True)
class ModelArguments:
    """The model.

    Args:
        model: A hub id or a folder.
        lora: Train adapters only. Any of its flags turns it on, such as --lora.rank 16.
        plugins: Python files to import first, for the names that they register.
        mesh: Sizes of the axes data, fsdp, expert and tp, as in {"fsdp": 4, "tp": 2}. The default is all FSDP.
        compute_dtype: The default is bfloat16 on accelerators, float16 on a GPU without it, and float32 on a CPU.
        attention: "plain" uses the reference attention in place of the accelerator's own kernels.
        coordinator: HOST:PORT of process 0, to run on several hosts. TPU VMs and Slurm need none of these three.
        num_processes: In the whole job.
        process_id: Of this process, from 0.
    """

    model: str
    lora: LoRAConfig | None = None
    plugins: list[str] | str = field(default_factory=list)
    mesh: dict[str, int] | None = None
    compute_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    attention: Literal["fused", "plain"] = "fused"
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


@dataclass(slots=True, kw_only=True)
class DataArguments:
    """The data.

    Args:
        data: A file, a built-in task (sums, gsm8k; add :test for the held-out split), hf:NAME[:CONFIG][@SPLIT], or
            aligned text files such as {"source": "en.txt", "reference": "de.txt"}. Repeat the flag for several.
        columns: New names for columns, such as {"prompt": "question"}. {"category": []} leaves a column out.
        prompt_template: Makes the prompt from columns, as in "Translate into German: {source}".
        chat: Whether a prompt that is a string becomes a user's message, to go through the chat template.
    """

    data: list[Source] | Source
    columns: dict[str, list[str] | str] = field(default_factory=dict)
    prompt_template: str | None = None
    chat: bool = False


@dataclass(slots=True, kw_only=True)
class TrainingData(DataArguments):
    """The data.

    Args:
        eval_data: Held-out rows, given as `data` is.
    """

    eval_data: list[Source] | Source | None = None


@dataclass(slots=True, kw_only=True)
class RewardArguments:
    """Rewards.

    Args:
        reward: A registered name or file.py:function. Repeat the flag for several.
        reward_options: Keyword arguments by reward, such as {"format": {"pattern": "[0-9]+"}}.
        reward_timeout: If set, each function that could hang runs in worker processes, with these seconds a completion.
        reward_model: A sequence classifier with one label, whose score is added after those.
    """

    reward: list[str] | str = field(default_factory=list)
    reward_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    reward_timeout: float | None = None
    reward_model: str | None = None


@dataclass(slots=True, kw_only=True)
class ReferenceArguments:
    """The reference.

    Args:
        reference: The frozen model that the loss compares with. The default is the starting model.
    """

    reference: str | None = None


@dataclass(slots=True, kw_only=True)
class ClusterArguments:
    """Where each role runs.

    Args:
        role_to_mesh: Meshes by role, such as {"actor": {"fsdp": 4}, "rollout": {"data": 4, "first_device": 4}}.
    """

    role_to_mesh: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class CriticArguments:
    """The critic.

    Args:
        critic: The model that the critic starts from. The default is the starting model.
    """

    critic: str | None = None


@dataclass(slots=True, kw_only=True)
class TeacherArguments:
    """The teacher.

    Args:
        teacher: A model with the same vocabulary.
    """

    teacher: str


@dataclass(slots=True, kw_only=True)
class EvalArguments:
    """With a reward, completions are sampled and scored. Without one, the loss on the rows' own answers is given.

    Args:
        num_samples: Completions for each row.
        pass_at: The values of k for pass@k. The default is 1 and num_samples.
        max_length: For the loss, a longer row is dropped and counted.
        seed: Decides the samples.
    """

    num_samples: int = 1
    pass_at: list[int] = field(default_factory=list)
    max_length: int | None = None
    seed: int = 0


@dataclass(slots=True, kw_only=True)
class ExportArguments:
    """The result.

    Args:
        output_dir: Where to write the model.
        dtype: One type for every weight. By default nothing is rounded.
        merge: Whether an adapter is merged into its base.
    """

    output_dir: str
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    merge: bool = True


@dataclass(slots=True, kw_only=True)
class InspectArguments:
    """What to show.

    Args:
        model: A hub id or a folder. Its weights are not read.
        method: Whose view of the rows to show. The default goes by the columns.
        show: The number of rows to print.
    """

    model: str
    method: Literal["sft", "dpo", "kto", "rl"] | None = None
    show: int = 3


@dataclass(slots=True, kw_only=True)
class GenerateArguments(DataArguments):
    """What to complete.

    Args:
        prompt: One question, asked through the chat template if the model has one. Give this or `data`.
        output: A new file for the results, as JSON Lines. The default is standard output.
        seed: Decides the samples.
    """

    data: list[Source] | Source | None = None  # type: ignore[assignment]
    prompt: str | None = None
    output: str | None = None
    seed: int = 0


@dataclass(slots=True, kw_only=True)
class ProfileArguments:
    """Profiling.

    Args:
        profile: Whether to print where the time went, and write a trace to the current folder.
    """

    profile: bool = False


@dataclass(slots=True, kw_only=True)
class DryRunArguments:
    """A dry run.

    Args:
        dry_run: Devices, such as h100:8 or t4. The job is compiled for them without its weights, and nothing is
            trained. It prints whether the job fits and how fast it would run, and writes plan.json.
    """

    dry_run: str | None = None


@dataclass(slots=True, kw_only=True)
class ReportArguments:
    """The page.

    Args:
        output: Where to write it. The default is report.html, in the run's folder if there is one run.
    """

    runs: list[str]
    output: str | None = None
