"""Loads what a command's flags name: models and reward functions."""

from pathlib import Path

import tunix_like as tl
from tunix_like.cli.job import Job
from tunix_like.config import inputs
from tunix_like.config.checks import listed
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.rewards import functions, workers


def load_model(
    job: Job, other_model: str | None = None, role: str = "actor"
) -> tuple[Decoder, Tokenizer]:
    """Loads the model of `--model`, or else `other_model`, straight onto the mesh of its role.

    Only the model of `--model` gets LoRA adapters. The reference and the critic read that model's
    tokens, so they get the same new ones.
    """
    arguments = job[inputs.ModelArguments]
    role_to_mesh = {}
    if inputs.ClusterArguments in job:
        role_to_mesh = job[inputs.ClusterArguments].role_to_mesh
    name = other_model or arguments.model
    has_new_tokens = not other_model or role in ("reference", "critic")
    return tl.load(
        name,
        mesh=role_to_mesh.get(role) or role_to_mesh.get("actor") or arguments.mesh,
        lora=None if other_model else arguments.lora,
        base_model=arguments.base_model if name == arguments.model else None,
        chat_template=arguments.chat_template if has_new_tokens else None,
        added_tokens=arguments.added_tokens if has_new_tokens else (),
        compute_dtype=arguments.compute_dtype,
        attention=arguments.attention,
    )


def load_other_models(job: Job) -> dict[str, Decoder]:
    """Loads the models that flags name besides `--model`.

    Returns:
        The models by role, which is also the keyword that a learner or a cluster takes them by.
    """
    names: dict[str, str | None] = {}
    if inputs.ReferenceArguments in job:
        names["reference"] = job[inputs.ReferenceArguments].reference
    if inputs.RewardArguments in job:
        names["reward"] = job[inputs.RewardArguments].reward_model
    if inputs.CriticArguments in job:
        names["critic"] = job[inputs.CriticArguments].critic
    if inputs.TeacherArguments in job:
        names["teacher"] = job[inputs.TeacherArguments].teacher

    models = {}
    for role, name in names.items():
        if name:
            models[role], _ = load_model(job, name, role)
    return models


def load_reward_fns(job: Job) -> list[functions.RewardFn]:
    """Returns a function for each `--reward`, with its options and its timeout."""
    if inputs.RewardArguments not in job:
        return []
    arguments = job[inputs.RewardArguments]
    names = listed(arguments.reward)
    options = arguments.reward_options
    require(set(options) <= set(names), f"reward_options may name only these rewards: {names}.")
    reward_fns = [functions.scorer(name, **options.get(name, {})) for name in names]
    if arguments.reward_timeout is None:
        return reward_fns
    require(reward_fns, "reward_timeout would have no effect without a --reward.")
    return [workers.with_timeout(reward_fn, arguments.reward_timeout) for reward_fn in reward_fns]


def import_plugins(arguments: inputs.ModelArguments) -> None:
    for plugin in listed(arguments.plugins):
        functions.import_file(Path(plugin).expanduser().resolve())
