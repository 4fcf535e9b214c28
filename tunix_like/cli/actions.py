"""What each command does with its settings."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import tunix_like as tl
from tunix_like.cli.main import Job
from tunix_like.config import inputs
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.data.tasks import TASKS
from tunix_like.errors import require
from tunix_like.rewards import functions
from tunix_like.rl.rollouts import prompt_of


def _rows(source: Any, arguments: inputs.DataArguments) -> Rows:
    task, _, split = str(source).partition(":")
    if task in TASKS and not Path(source).exists():
        require(not arguments.columns, f"--columns does not apply to the built-in task {task}.")
        return TASKS[task](split or "train")
    return tl.data.read(source, columns=arguments.columns, chat=arguments.chat)


def _load(job: Job, name: str | None = None) -> tuple[Any, Any]:
    arguments = job[inputs.ModelArguments]
    return tl.load(name or arguments.model, mesh=arguments.mesh, compute_dtype=arguments.compute_dtype)


def _data(job: Job) -> tuple[Rows, Rows | None]:
    require(job[tl.TrainingConfig].output_dir, "Give --output_dir, the folder for the trained model and the logs.")
    arguments = job[inputs.TrainingData]
    return _rows(arguments.data, arguments), _rows(arguments.eval_data, arguments) if arguments.eval_data else None


def train_rl(job: Job) -> None:
    arguments, algorithm = job[inputs.RLArguments], job[tl.AlgorithmConfig]
    rewards = [arguments.reward] if isinstance(arguments.reward, str) else arguments.reward
    reward_fns = [functions.resolve(reward) for reward in rewards]
    data = _data(job)
    model, tokenizer = _load(job)
    reference = _load(job, arguments.reference)[0] if arguments.reference and algorithm.beta else None
    cluster = tl.RLCluster(model, tokenizer, reference=reference)
    learner = getattr(tl, str(job.command.learner))(
        cluster, algorithm, reward_fns, job[tl.TrainingConfig], job[tl.RolloutConfig]
    )
    learner.train(*data, recipe=job.yaml)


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
