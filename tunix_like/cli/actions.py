"""The function that runs each command. `Command.action` names one of them."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax

import tunix_like as tl
from tunix_like import buckets
from tunix_like.cli import evaluation, loading
from tunix_like.cli.data import load_rows, load_training_rows
from tunix_like.cli.job import Job
from tunix_like.config import checks, inputs
from tunix_like.config.supervised import SupervisedConfig
from tunix_like.data import preview
from tunix_like.data.chat import default_template
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import ExampleBuilder
from tunix_like.devices import hosts, simulation
from tunix_like.errors import require
from tunix_like.models.hf.upload import prepare_repository
from tunix_like.runs.loading import load_without_weights

Action = Callable[[Job], None]


def run(job: Job) -> None:
    """Sets up the process, and runs the command: for real, as a dry run, or under the profiler."""
    tl.configure_process()
    dry_run_target = job[inputs.DryRunArguments].dry_run if inputs.DryRunArguments in job else None
    if dry_run_target is not None:
        _use_only_the_cpu()
    if inputs.ModelArguments in job:
        arguments = job[inputs.ModelArguments]
        if dry_run_target is None:
            tl.initialize(arguments.coordinator, arguments.num_processes, arguments.process_id)
        loading.import_plugins(arguments)

    action = ACTIONS[job.command.action]
    if dry_run_target is not None:
        with tl.dry_run(dry_run_target):
            action(job)
    elif inputs.ProfileArguments in job and job[inputs.ProfileArguments].profile:
        _run_with_profile(action, job)
    else:
        action(job)


def _use_only_the_cpu() -> None:
    """Keeps JAX off this machine's accelerator, which a running job may be holding."""
    jax.config.update("jax_platforms", "cpu")


def _run_with_profile(action: Action, job: Job) -> None:
    with tl.profile() as profile:
        action(job)
    trace_file = time.strftime("trace-%Y%m%d-%H%M%S.json")
    profile.export_trace(trace_file)
    print(f"{profile.summary()}\nThe trace is in {trace_file}", file=sys.stderr)


def train(job: Job) -> None:
    """Builds the command's learner and trains it."""
    # Rewards and data come before the models, so that a mistake in them shows at once.
    training_config = job[tl.TrainingConfig]
    reward_fns = loading.load_reward_fns(job)
    require(
        training_config.output_dir or simulation.current(),
        "Give --output_dir, the folder for the trained model and the logs.",
    )
    rows, eval_rows = load_training_rows(job[inputs.TrainingData])
    model, tokenizer = loading.load_model(job)
    other_models: dict[str, Any] = loading.load_other_models(job)

    algo_config: Any = job[tl.AlgorithmConfig if tl.AlgorithmConfig in job else SupervisedConfig]
    learner_class = getattr(tl, algo_config.learner)
    if tl.AlgorithmConfig in job:
        # The cluster also takes roles by their names, which is how the flag gives them.
        role_to_mesh: Any = job[inputs.ClusterArguments].role_to_mesh
        cluster = tl.RLCluster(model, tokenizer, role_to_mesh=role_to_mesh, **other_models)
        learner = learner_class(
            cluster,
            algo_config,
            reward_fns,
            training_config,
            rollout_config=job[tl.RolloutConfig],
        )
    else:
        keywords = dict(other_models)
        if tl.RolloutConfig in job:  # SFT and distillation may sample.
            keywords["rollout_config"] = job[tl.RolloutConfig]
        if reward_model := keywords.pop("reward", None):
            reward_fns.append(tl.RewardModel(reward_model))
        if reward_fns:
            keywords["reward_fns"] = reward_fns
        learner = learner_class(model, tokenizer, algo_config, training_config, **keywords)
    learner.train(rows, eval_rows, recipe=job.yaml)


def export(job: Job) -> None:
    """Writes the model in Hugging Face's format, and prints the folder."""
    arguments = job[inputs.ExportArguments]
    if arguments.push_to_hub:
        prepare_repository(arguments.push_to_hub, arguments.hub_public)
    else:
        checks.unread(arguments, ["hub_public"], "without push_to_hub")
    model, tokenizer = loading.load_model(job)
    folder = tl.export(
        model, tokenizer, arguments.output_dir, dtype=arguments.dtype, merge=arguments.merge
    )
    print(folder)
    if arguments.push_to_hub and hosts.is_first():
        print(tl.push_to_hub(folder, arguments.push_to_hub, public=arguments.hub_public))


def check(job: Job) -> None:
    """Tests this machine, and exits with status 1 if anything fails."""
    # It imports several learners, which other commands should not have to wait for.
    from tunix_like.diagnostics.check import check as check_machine

    if not check_machine():
        sys.exit(1)


def report(job: Job) -> None:
    """Writes the report of one run or several, and prints its path."""
    arguments = job[inputs.ReportArguments]
    default_folder = arguments.runs[0] if len(arguments.runs) == 1 else "."
    path = arguments.output or buckets.as_path(default_folder) / "report.html"
    print(tl.write_report(arguments.runs, path))


def inspect(job: Job) -> None:
    """Prints rows as the model will see them. It reads the tokenizer, but no weights."""
    _use_only_the_cpu()
    arguments = job[inputs.InspectArguments]
    data = job[inputs.DataArguments]
    config = job[SupervisedConfig]
    rows = load_rows(data.data, data)
    model, tokenizer = load_without_weights(
        arguments.model,
        base_model=arguments.base_model,
        chat_template=arguments.chat_template,
        added_tokens=arguments.added_tokens,
    )
    default_template.set_if_needed(tokenizer, rows)
    codec = ChatCodec(tokenizer).with_template_kwargs(config.chat_template_kwargs)
    examples = ExampleBuilder(codec, model.max_positions, config.max_length)
    for line in preview.lines(rows, examples, arguments.method, arguments.show):
        print(line)


ACTIONS: dict[str, Action] = {
    "train": train,
    "evaluate": evaluation.evaluate,
    "generate": evaluation.generate,
    "export": export,
    "check": check,
    "report": report,
    "inspect": inspect,
}
