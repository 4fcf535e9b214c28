"""The flags that say what a command loads and writes: the model, the data and the rewards.

Each docstring here is shown by `--help`, with its first line as the title of a group of flags.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from tunix_like.config.lora import LoRAConfig

# A file, a task or a dataset by name, or aligned text files by the column that each one fills.
Source = dict[str, str] | str


@dataclass(slots=True, kw_only=True)
class ModelArguments:
    """Choose the model, and how it is laid out on the devices.

    Args:
        model: Give the id of a model on the Hugging Face Hub, or the folder that holds its
            config.json.
        lora: Train LoRA adapters and keep the model's own weights frozen. Any of these flags turns
            LoRA on, as in --lora.rank 16.
        plugins: Name a Python file to import first, so that flags can use the names that it
            registers. Repeat the flag for several files.
        mesh: Set the sizes of the mesh axes data, fsdp, expert and tp, as in {"fsdp": 4, "tp": 2}.
            By default the weights are sharded over all devices with FSDP.
        compute_dtype: Set the type in which the forward and backward passes run. The default is
            bfloat16 on accelerators, float16 on a GPU without bfloat16, and float32 on a CPU.
        attention: Set this to "plain" to use plain XLA attention if the accelerator's fused kernels
            fail.
        coordinator: To run on several hosts, give the HOST:PORT of process 0, together with
            num_processes and process_id. TPU VMs and Slurm need none of the three.
        num_processes: With coordinator, give the number of processes in the whole job.
        process_id: With coordinator, give the number of this process, counting from 0.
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


@dataclass(slots=True, kw_only=True)
class RewardArguments:
    """Choose how completions are scored.

    Args:
        reward: Name a registered reward, or your own function as file.py:function. Repeat the flag
            for several rewards.
        reward_options: Pass keyword arguments to rewards by their names, as in
            {"format": {"pattern": "[0-9]+"}}.
        reward_timeout: Limit the seconds that a reward function may take for one completion.
            Functions that could hang then run in worker processes.
        reward_model: Give the hub id or folder of a sequence classifier with one label. Its score
            is one more reward, which comes after those of --reward.
    """

    reward: list[str] | str = field(default_factory=list)
    reward_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    reward_timeout: float | None = None
    reward_model: str | None = None


@dataclass(slots=True, kw_only=True)
class ReferenceArguments:
    """Choose the reference model.

    Args:
        reference: Give the hub id or folder of the frozen model that the loss compares the policy
            with. The default is the model that training starts from.
    """

    reference: str | None = None


@dataclass(slots=True, kw_only=True)
class ClusterArguments:
    """Choose the devices on which each role runs.

    Args:
        role_to_mesh: Give any of actor, reference, rollout, critic and reward a mesh of its own, as
            in {"actor": {"fsdp": 4}, "rollout": {"data": 4, "first_device": 4}}. By default the
            roles share the same devices.
    """

    role_to_mesh: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class CriticArguments:
    """Choose the critic.

    Args:
        critic: Give the hub id or folder of the model that the critic starts from. The default is
            the model that training starts from.
    """

    critic: str | None = None


@dataclass(slots=True, kw_only=True)
class TeacherArguments:
    """Choose the teacher.

    Args:
        teacher: Give the hub id or folder of the model to learn from. It must have the same
            vocabulary as the student.
    """

    teacher: str


@dataclass(slots=True, kw_only=True)
class EvalArguments:
    """With a reward, samples are scored. Without one, the loss on the rows' answers is measured.

    Args:
        num_samples: Set how many completions are sampled and scored for each row.
        pass_at: List the values of k for which to report pass@k. The default is 1 and num_samples.
        max_length: When measuring the loss, drop and count the rows that have more tokens than
            this.
        seed: Change this seed to draw different samples.
    """

    num_samples: int = 1
    pass_at: list[int] = field(default_factory=list)
    max_length: int | None = None
    seed: int = 0


@dataclass(slots=True, kw_only=True)
class ExportArguments:
    """Choose where and how the model is written.

    Args:
        output_dir: Give the folder to write the model to.
        dtype: Convert every weight to this type. By default no weight is rounded.
        merge: Set this to false to write a LoRA adapter by itself, and not merged into its base
            model.
    """

    output_dir: str
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    merge: bool = True


@dataclass(slots=True, kw_only=True)
class InspectArguments:
    """Choose what to show.

    Args:
        model: Give the hub id or folder of the model whose tokenizer and chat template to use. Its
            weights are not read.
        method: Show the rows as this training method would see them. By default the method is
            inferred from the columns.
        show: Set how many rows are printed.
    """

    model: str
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
