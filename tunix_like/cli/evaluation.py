"""The commands that try a model on rows: `eval` and `generate`."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

import tunix_like as tl
from tunix_like.cli import loading
from tunix_like.cli.data import load_rows
from tunix_like.cli.job import Job
from tunix_like.config import checks, inputs
from tunix_like.data.columns import prompt_of
from tunix_like.data.order import row_at
from tunix_like.data.rows import Rows
from tunix_like.errors import require
from tunix_like.metrics import Metrics
from tunix_like.rewards.functions import RewardFn


def evaluate(job: Job) -> None:
    """Prints the rewards of a model's samples or, if no reward is given, its loss on the rows."""
    data = job[inputs.DataArguments]
    rows = load_rows(data.data, data)
    reward_fns = loading.load_reward_fns(job)
    reward_model = job[inputs.RewardArguments].reward_model
    if reward_model:
        reward_fns.append(tl.RewardModel(*loading.load_model(job, reward_model)))
    metrics = _evaluate_rewards(job, rows, reward_fns) if reward_fns else _evaluate_loss(job, rows)
    print(json.dumps(metrics, indent=2))


def _evaluate_rewards(job: Job, rows: Rows, reward_fns: list[RewardFn]) -> Metrics:
    arguments = job[inputs.EvalArguments]
    checks.unread(arguments, ["max_length"], "with a reward. max_prompt_length limits prompts")
    model, tokenizer = loading.load_model(job)
    return tl.evaluate(
        model,
        tokenizer,
        rows,
        reward_fns,
        job[tl.RolloutConfig],
        num_samples=arguments.num_samples,
        pass_at=arguments.pass_at,
        seed=arguments.seed,
    )


def _evaluate_loss(job: Job, rows: Rows) -> Metrics:
    arguments = job[inputs.EvalArguments]
    rollout_config = job[tl.RolloutConfig]
    reason = "without a reward, where nothing is sampled"
    checks.unread(arguments, ["num_samples", "pass_at", "seed"], reason)
    rollout_config.refuse_sampling_settings(reason)

    model, tokenizer = loading.load_model(job)
    is_reward_model = model.has_scalar_head
    learner_class: type[Any] = tl.RewardLearner if is_reward_model else tl.SFTLearner
    config = learner_class.config_class(
        max_length=arguments.max_length, chat_template_kwargs=rollout_config.chat_template_kwargs
    )
    return learner_class(model, tokenizer, config).evaluate(rows)


def generate(job: Job) -> None:
    """Samples a completion of `--prompt`, or of each row of `--data`."""
    arguments = job[inputs.GenerateArguments]
    has_prompt = arguments.prompt is not None
    has_data = arguments.data is not None
    require(has_prompt != has_data, "Give either --prompt or --data.")
    if has_prompt:
        checks.unread(arguments, ["columns", "prompt_template"], "on --prompt")
    output = _prepare_new_file(arguments.output) if arguments.output else None

    data = load_rows(arguments.data, arguments) if arguments.data else []
    rows = [row_at(data, index) for index in range(len(data))]
    prompts: list[Any] = [prompt_of(row) for row in rows]
    tools = [row.get("tools") for row in rows]
    model, tokenizer = loading.load_model(job)
    if not rows:
        conversation = [{"role": "user", "content": arguments.prompt}]
        prompts = [conversation if tokenizer.chat_template else arguments.prompt]

    sampler = tl.Sampler(model, tokenizer, seed=arguments.seed)
    completions = sampler.generate(prompts, job[tl.RolloutConfig], tools=tools)
    if not rows and not output:
        print(completions[0].text)
        return
    with _open_or_stdout(output) as file:
        for prompt, completion in zip(prompts, completions, strict=True):
            record = {
                "prompt": prompt,
                "completion": completion.text,
                "finish_reason": completion.finish_reason,
            }
            print(json.dumps(record, ensure_ascii=False), file=file)


def _prepare_new_file(name: str) -> Path:
    """Makes sure, before any slow work, that a new file can be written at this path."""
    path = Path(name).expanduser()
    require(not path.exists(), f"{path} already exists.")
    path.parent.mkdir(parents=True, exist_ok=True)
    require(os.access(path.parent, os.W_OK), f"Can't write to {path.parent}.")
    return path


def _open_or_stdout(path: Path | None) -> contextlib.AbstractContextManager[TextIO]:
    if path is None:
        return contextlib.nullcontext(sys.stdout)
    return path.open("x", encoding="utf-8")
