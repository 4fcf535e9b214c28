"""What each command does with its settings."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import tunix_like as tl
from tunix_like import sharding
from tunix_like.cli.main import Job
from tunix_like.config import inputs
from tunix_like.data import preview
from tunix_like.data.advice import prompt_of
from tunix_like.data.chat import ChatCodec
from tunix_like.data.examples import Examples
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.data.tasks import TASKS
from tunix_like.errors import require
from tunix_like.models import folder as files
from tunix_like.models.load import build
from tunix_like.rewards import functions

# A learner's or cluster's argument: the settings and the flag that name its model.
OTHER_MODELS = {
    "reference": (inputs.ReferenceArguments, "reference"),
    "reward": (inputs.RewardArguments, "reward_model"),
    "critic": (inputs.CriticArguments, "critic"),
    "teacher": (inputs.TeacherArguments, "teacher"),
}


def _rows(source: Any, arguments: inputs.DataArguments) -> Rows:
    task, _, split = str(source).partition(":")
    if task in TASKS and not Path(source).exists():
        require(
            not (arguments.columns or arguments.prompt_template),
            f"--columns and --prompt_template don't apply to the built-in task {task}.",
        )
        return TASKS[task](split or "train")
    return tl.data.read(
        source, columns=arguments.columns, prompt_template=arguments.prompt_template, chat=arguments.chat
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
    names, timeout = _listed(arguments.reward), arguments.reward_timeout
    require(set(arguments.reward_options) <= set(names), f"reward_options may name only these rewards: {names}.")
    found = [functions.scorer(name, **arguments.reward_options.get(name, {})) for name in names]
    return [tl.Isolated(fn, timeout) if timeout and ":" in name else fn for name, fn in zip(names, found, strict=True)]


def _listed(names: list[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else names


def run(job: Job) -> None:
    if inputs.ModelArguments in job:
        arguments = job[inputs.ModelArguments]
        tl.initialize(arguments.coordinator, arguments.num_processes, arguments.process_id)
        for plugin in _listed(arguments.plugins):
            functions.import_file(Path(plugin).expanduser().resolve())
    globals()[job.command.action](job)


def train(job: Job) -> None:
    config, data, reward_fns = job[tl.TrainingConfig], job[inputs.TrainingData], _reward_fns(job)
    require(config.output_dir, "Give --output_dir, the folder for the trained model and the logs.")
    rows, eval_rows = _rows(data.data, data), _rows(data.eval_data, data) if data.eval_data else None
    model, tokenizer = _load(job)
    named = {role: getattr(job[kind], flag) for role, (kind, flag) in OTHER_MODELS.items() if kind in job}
    if tl.AlgorithmConfig in job and not job[tl.AlgorithmConfig].beta:
        del named["reference"]
    others = {role: _load(job, name, role)[0] for role, name in named.items() if name}
    settings = {"rollout_config": job[tl.RolloutConfig]} if tl.RolloutConfig in job else {}
    kind = getattr(tl, str(job.command.learner))
    if tl.AlgorithmConfig in job:
        learner = kind(
            tl.RLCluster(model, tokenizer, role_to_mesh=job[inputs.ClusterArguments].role_to_mesh, **others),
            job[tl.AlgorithmConfig],
            reward_fns,
            config,
            **settings,
        )
    else:
        learner = kind(model, tokenizer, job[tl.SFTConfig], config, **settings, **others)
    learner.train(rows, eval_rows, recipe=job.yaml)


def evaluate(job: Job) -> None:
    arguments, data, rollout = job[inputs.EvalArguments], job[inputs.DataArguments], job[tl.RolloutConfig]
    rows, reward_fns = _rows(data.data, data), _reward_fns(job)
    if name := job[inputs.RewardArguments].reward_model:
        reward_fns.append(tl.RewardModel(*_load(job, name)))
    model, tokenizer = _load(job)
    if reward_fns:
        sampling = {"num_samples": arguments.num_samples, "pass_at": arguments.pass_at, "seed": arguments.seed}
        metrics = tl.evaluate(model, tokenizer, rows, reward_fns, rollout, **sampling)
    else:
        kind: Any = tl.SFTLearner if model.ends.score is None else tl.RewardLearner
        config = kind.config_class(max_length=arguments.max_length, chat_template_kwargs=rollout.chat_template_kwargs)
        metrics = kind(model, tokenizer, config).evaluate(rows)
    print(json.dumps(metrics, indent=2))


def export(job: Job) -> None:
    arguments = job[inputs.ExportArguments]
    print(tl.export(*_load(job), arguments.output_dir, dtype=arguments.dtype, merge=arguments.merge))


def inspect(job: Job) -> None:
    arguments, data, config = job[inputs.InspectArguments], job[inputs.DataArguments], job[tl.SFTConfig]
    rows, folder = _rows(data.data, data), files.locate(arguments.model, files.SMALL_FILES)
    context = build(folder, sharding.make_mesh()).spec.max_positions
    codec = ChatCodec(files.load_tokenizer(folder)).using(config.chat_template_kwargs)
    for line in preview.lines(
        rows, Examples(codec, min(config.max_length or context, context)), arguments.method, arguments.show
    ):
        print(line)


def generate(job: Job) -> None:
    arguments = job[inputs.GenerateArguments]
    require((arguments.prompt is None) != (arguments.data is None), "Give either --prompt or --data.")
    require(not arguments.output or not Path(arguments.output).exists(), f"{arguments.output} already exists.")
    rows = _rows(arguments.data, arguments) if arguments.data else None
    prompts = [prompt_of(row_at(rows, i)) for i in range(len(rows))] if rows else []
    model, tokenizer = _load(job)
    if not rows:
        prompts = [[{"role": "user", "content": arguments.prompt}] if tokenizer.chat_template else arguments.prompt]
    completions = tl.Sampler(model, tokenizer, seed=arguments.seed).generate(prompts, job[tl.RolloutConfig])
    with (
        Path(arguments.output).open("x", encoding="utf-8")
        if arguments.output
        else contextlib.nullcontext(sys.stdout) as out
    ):
        for prompt, completion in zip(prompts, completions, strict=True):
            record = {"prompt": prompt, "completion": completion.text, "finish_reason": completion.finish_reason}
            print(json.dumps(record, ensure_ascii=False) if rows or arguments.output else completion.text, file=out)
