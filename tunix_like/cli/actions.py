"""What each command does with its settings."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax

import tunix_like as tl
from tunix_like.cli.main import Job
from tunix_like.config import inputs
from tunix_like.config.checks import listed, unread
from tunix_like.data import preview
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.data.chat.examples import Examples
from tunix_like.data.columns import prompt_of
from tunix_like.data.concatenation import concatenate
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.data.tasks import TASKS
from tunix_like.devices import sharding, simulation
from tunix_like.errors import require
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.load import build
from tunix_like.rewards import functions, workers

# A learner's or cluster's argument: the settings and the flag that name its model.
OTHER_MODELS = {
    "reference": (inputs.ReferenceArguments, "reference"),
    "reward": (inputs.RewardArguments, "reward_model"),
    "critic": (inputs.CriticArguments, "critic"),
    "teacher": (inputs.TeacherArguments, "teacher"),
}


def _rows(sources: list[inputs.Source] | inputs.Source, arguments: inputs.DataArguments) -> Rows:
    return concatenate(
        [
            _source_rows(one, arguments)
            for one in (sources if isinstance(sources, list) else [sources])
        ]
    )


def _source_rows(source: inputs.Source, arguments: inputs.DataArguments) -> Rows:
    task, _, split = str(source).partition(":")
    if task in TASKS and not Path(str(source)).is_file():
        require(
            not (arguments.columns or arguments.prompt_template),
            f"--columns and --prompt_template don't apply to the built-in task {task}.",
        )
        return TASKS[task](
            *(split or "train").split(":", task == "gsm8k")
        )  # which may name a local copy
    return tl.data.read(
        source,
        columns=arguments.columns,
        prompt_template=arguments.prompt_template,
        chat=arguments.chat,
    )


def _load(job: Job, other: str | None = None, role: str = "actor") -> tuple[Any, Any]:
    """The job's model or another, straight onto its role's mesh."""
    arguments = job[inputs.ModelArguments]
    meshes = job[inputs.ClusterArguments].role_to_mesh if inputs.ClusterArguments in job else {}
    return tl.load(
        other or arguments.model,
        mesh=meshes.get(role) or meshes.get("actor") or arguments.mesh,
        lora=None if other else arguments.lora,
        compute_dtype=arguments.compute_dtype,
        attention=arguments.attention,
    )


def _reward_fns(job: Job) -> list[functions.RewardFn]:
    if inputs.RewardArguments not in job:
        return []
    arguments = job[inputs.RewardArguments]
    names, timeout = listed(arguments.reward), arguments.reward_timeout
    require(
        set(arguments.reward_options) <= set(names),
        f"reward_options may name only these rewards: {names}.",
    )
    found = [functions.scorer(name, **arguments.reward_options.get(name, {})) for name in names]
    require(found or timeout is None, "reward_timeout would have no effect without a --reward.")
    return found if timeout is None else [workers.with_timeout(fn, timeout) for fn in found]


def run(job: Job) -> None:
    target = job[inputs.DryRunArguments].dry_run if inputs.DryRunArguments in job else None
    if target is not None:
        jax.config.update(
            "jax_platforms", "cpu"
        )  # a running job may hold this machine's own accelerator
    if inputs.ModelArguments in job:
        arguments = job[inputs.ModelArguments]
        if target is None:
            tl.initialize(arguments.coordinator, arguments.num_processes, arguments.process_id)
        for plugin in listed(arguments.plugins):
            functions.import_file(Path(plugin).expanduser().resolve())
    action = globals()[job.command.action]
    if target is not None:
        with tl.dry_run(target):
            return action(job)
    if inputs.ProfileArguments not in job or not job[inputs.ProfileArguments].profile:
        return action(job)
    with tl.profile() as profile:
        action(job)
    profile.export_trace(path := time.strftime("trace-%Y%m%d-%H%M%S.json"))
    print(f"{profile.summary()}\nThe trace is in {path}", file=sys.stderr)


def train(job: Job) -> None:
    config, data, reward_fns = job[tl.TrainingConfig], job[inputs.TrainingData], _reward_fns(job)
    require(
        config.output_dir or simulation.current(),
        "Give --output_dir, the folder for the trained model and the logs.",
    )
    rows, eval_rows = (
        _rows(data.data, data),
        _rows(data.eval_data, data) if data.eval_data else None,
    )
    model, tokenizer = _load(job)
    named = {
        role: getattr(job[kind], flag) for role, (kind, flag) in OTHER_MODELS.items() if kind in job
    }
    others = {role: _load(job, name, role)[0] for role, name in named.items() if name}
    settings = {"rollout_config": job[tl.RolloutConfig]} if tl.RolloutConfig in job else {}
    kind = getattr(tl, str(job.command.learner))
    if tl.AlgorithmConfig in job:
        learner = kind(
            tl.RLCluster(
                model, tokenizer, role_to_mesh=job[inputs.ClusterArguments].role_to_mesh, **others
            ),
            job[tl.AlgorithmConfig],
            reward_fns,
            config,
            **settings,
        )
    else:
        learner = kind(model, tokenizer, job[tl.SFTConfig], config, **settings, **others)
    learner.train(rows, eval_rows, recipe=job.yaml)


def evaluate(job: Job) -> None:
    arguments, data, rollout = (
        job[inputs.EvalArguments],
        job[inputs.DataArguments],
        job[tl.RolloutConfig],
    )
    rows, reward_fns = _rows(data.data, data), _reward_fns(job)
    if name := job[inputs.RewardArguments].reward_model:
        reward_fns.append(tl.RewardModel(*_load(job, name)))
    if reward_fns:
        unread(arguments, ["max_length"], "with a reward. max_prompt_length limits prompts")
    else:
        reason = "without a reward, where nothing is sampled"
        unread(arguments, ["num_samples", "pass_at", "seed"], reason)
        rollout.refuse_sampling_settings(reason)
    model, tokenizer = _load(job)
    if reward_fns:
        sampling = {
            "num_samples": arguments.num_samples,
            "pass_at": arguments.pass_at,
            "seed": arguments.seed,
        }
        metrics = tl.evaluate(model, tokenizer, rows, reward_fns, rollout, **sampling)
    else:
        kind: Any = tl.SFTLearner if model.ends.score is None else tl.RewardLearner
        config = kind.config_class(
            max_length=arguments.max_length, chat_template_kwargs=rollout.chat_template_kwargs
        )
        metrics = kind(model, tokenizer, config).evaluate(rows)
    print(json.dumps(metrics, indent=2))


def export(job: Job) -> None:
    arguments = job[inputs.ExportArguments]
    print(
        tl.export(*_load(job), arguments.output_dir, dtype=arguments.dtype, merge=arguments.merge)
    )


def check(job: Job) -> None:
    from tunix_like.diagnostics import (
        check,  # it imports the learners, which most commands need only one of
    )

    if not check.check():
        sys.exit(1)


def report(job: Job) -> None:
    arguments = job[inputs.ReportArguments]
    default = Path(arguments.runs[0] if len(arguments.runs) == 1 else "", "report.html")
    print(tl.write_report(arguments.runs, arguments.output or default))


def inspect(job: Job) -> None:
    jax.config.update("jax_platforms", "cpu")  # a running job may hold the accelerator
    arguments, data, config = (
        job[inputs.InspectArguments],
        job[inputs.DataArguments],
        job[tl.SFTConfig],
    )
    rows, folder = _rows(data.data, data), files.locate(arguments.model, files.SMALL_FILES)
    context = build(folder, sharding.make_mesh()).spec.max_positions
    codec = ChatCodec(files.load_tokenizer(folder)).using(config.chat_template_kwargs)
    for line in preview.lines(
        rows, Examples(codec, context, config.max_length), arguments.method, arguments.show
    ):
        print(line)


def generate(job: Job) -> None:
    arguments = job[inputs.GenerateArguments]
    require(
        (arguments.prompt is None) != (arguments.data is None), "Give either --prompt or --data."
    )
    if arguments.prompt is not None:
        unread(arguments, ["columns", "prompt_template"], "on --prompt")
    output = Path(arguments.output).expanduser() if arguments.output else None
    if output:
        require(not output.exists(), f"{output} already exists.")
        output.parent.mkdir(parents=True, exist_ok=True)
        require(os.access(output.parent, os.W_OK), f"Can't write to {output.parent}.")
    data = _rows(arguments.data, arguments) if arguments.data else []
    rows = [row_at(data, i) for i in range(len(data))]
    prompts, tools = [prompt_of(row) for row in rows], [row.get("tools") for row in rows]
    model, tokenizer = _load(job)
    if not rows:
        prompts = [
            [{"role": "user", "content": arguments.prompt}]
            if tokenizer.chat_template
            else arguments.prompt
        ]
    completions = tl.Sampler(model, tokenizer, seed=arguments.seed).generate(
        prompts, job[tl.RolloutConfig], tools=tools
    )
    with (
        output.open("x", encoding="utf-8") if output else contextlib.nullcontext(sys.stdout) as out
    ):
        for prompt, completion in zip(prompts, completions, strict=True):
            record = {
                "prompt": prompt,
                "completion": completion.text,
                "finish_reason": completion.finish_reason,
            }
            print(
                json.dumps(record, ensure_ascii=False) if rows or output else completion.text,
                file=out,
            )
