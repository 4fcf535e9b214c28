"""The flags that name models, and say where they run."""

from dataclasses import dataclass, field
from typing import Literal

from tunix_like.config.lora import LoRAConfig


@dataclass(slots=True, kw_only=True)
class ModelArguments:
    """Choose the model, and how it is laid out on the devices.

    Args:
        model: Give the id of a model on the Hugging Face Hub, or the folder that holds its
            config.json.
        lora: Train LoRA adapters and keep the model's own weights frozen. Any of these flags turns
            LoRA on, as in --lora.rank 16.
        base_model: If the model is an adapter, give the hub id or folder of its base, in place of
            the one that it names. Use it if that one has moved, or is a bitsandbytes copy.
        chat_template: Replace the model's chat template by that of a hub id or a model's folder, by
            a Jinja file, or by "default". A model that has none gets the default one if the data
            holds conversations. Tokens that the template needs are added.
        added_tokens: List texts that each become one new token with an embedding of its own, as in
            ["<plan>", "</plan>"].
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
    base_model: str | None = None
    chat_template: str | None = None
    added_tokens: list[str] = field(default_factory=list)
    plugins: list[str] | str = field(default_factory=list)
    mesh: dict[str, int] | None = None
    compute_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    attention: Literal["fused", "plain"] = "fused"
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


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
