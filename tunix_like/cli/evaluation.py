"""The commands that try a model on rows: `eval` and `generate`."""

import contextlib
import gc
import json
import sys
from pathlib import Path
from typing import Any, TextIO

import tunix_like as tl
from tunix_like.cli import loading
from tunix_like.cli.data import load_rows
from tunix_like.cli.held_out import rows_to_measure
from tunix_like.cli.job import Job
from tunix_like.cli.measurement import Measurement
from tunix_like.config import checks, inputs
from tunix_like.data.columns import prompt_of
from tunix_like.data.order import row_at
from tunix_like.devices import hosts
from tunix_like.errors import printable, require
from tunix_like.metrics import Metrics
from tunix_like.rl.results import Evaluation, prepare_new_file, prepare_results_file
from tunix_like.runs.loading import needs_base


def evaluate(job: Job) -> None:
    """Prints a model's rewards or its loss as JSON, and says on stderr what was measured."""
    arguments = job[inputs.EvalArguments]
    model_name = job[inputs.ModelArguments].model
    output = arguments.output
    if output:
        hosts.on_first(lambda: prepare_results_file(output))
    rows, which_rows = rows_to_measure(job[inputs.TrainingData], job.training_flags)
    measurement = Measurement(job, rows)
    if arguments.compare_to:  # A mistake in its name must not wait for the first model's results.
        needs_base(arguments.compare_to)

    evaluation = measurement.of(model_name)
    baseline = None
    if arguments.compare_to:
        gc.collect()  # A model has reference cycles, which would keep its weights on the devices.
        baseline = measurement.of(arguments.compare_to)
        evaluation = tl.compare(evaluation, baseline)
    print(json.dumps(evaluation.metrics, indent=2), flush=True)

    _say(f"Measured {model_name} on {which_rows}: {measurement.description()}.")
    _say_what_training_flags_did(job, measurement)
    if baseline and arguments.compare_to:
        _say_differences(evaluation.metrics, arguments.compare_to)
        if _counts_other_tokens(evaluation, baseline):
            _say(
                "The two models cut the rows into different tokens, so their losses don't compare."
            )
    if output:
        _say(f"Each row's results are in {hosts.on_first(lambda: evaluation.write(output))}")


def _say_what_training_flags_did(job: Job, measurement: Measurement) -> None:
    training = job.training_flags
    if training is None:
        return
    if unused := measurement.unused_flags():
        flags = ", ".join(f"--{name}" for name in unused)
        _say(f"Not used, since they only concern training: {flags}.")
    models = [job[inputs.ModelArguments].model, job[inputs.EvalArguments].compare_to]
    if training.run_folder and models == [training.starting_model, None]:
        trained = training.run_folder / "model"
        if trained.is_dir():
            _say(f"Training started from this model. For the trained one, add --model {trained}")


def _say_differences(metrics: Metrics, baseline_name: str) -> None:
    for name in ("reward", "loss", "accuracy"):
        if f"difference/{name}" not in metrics:
            continue
        mean, low, high = (metrics[f"difference/{name}{end}"] for end in ("", "_low", "_high"))
        verdict = "which may be chance" if low <= 0 <= high else "which is unlikely to be chance"
        _say(
            f"The {name} is {metrics[name]:.4g}, and {metrics[f'baseline/{name}']:.4g} for "
            f"{baseline_name}. The difference is {mean:+.3g} (95% interval {low:+.3g} to "
            f"{high:+.3g}), {verdict}."
        )


def _counts_other_tokens(evaluation: Evaluation, baseline: Evaluation) -> bool:
    """Returns whether a row that both models were measured on has other weights in their losses."""
    if "loss" not in evaluation.by_row:
        return False
    ours = evaluation.by_row["loss"].weights
    theirs = baseline.by_row["loss"].weights
    return bool(((ours != theirs) & (ours * theirs > 0)).any())


def _say(text: str) -> None:
    if hosts.is_first():
        print(printable(text), file=sys.stderr)


def generate(job: Job) -> None:
    """Samples a completion of `--prompt`, or of each row of `--data`."""
    arguments = job[inputs.GenerateArguments]
    has_prompt = arguments.prompt is not None
    has_data = arguments.data is not None
    require(has_prompt != has_data, "Give either --prompt or --data.")
    if has_prompt:
        checks.unread(arguments, ["columns", "prompt_template", "streaming"], "on --prompt")
    output = prepare_new_file(arguments.output) if arguments.output else None

    data = load_rows(arguments.data, arguments) if arguments.data else []
    rows = [row_at(data, index) for index in range(len(data))]
    prompts: list[Any] = [prompt_of(row) for row in rows]
    tools = [row.get("tools") for row in rows]
    model, tokenizer = loading.load_model(job)
    if not rows:
        conversation = [{"role": "user", "content": arguments.prompt}]
        if arguments.system_prompt:
            conversation.insert(0, {"role": "system", "content": arguments.system_prompt})
        is_chat = tokenizer.chat_template or arguments.system_prompt
        prompts = [conversation if is_chat else arguments.prompt]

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


def _open_or_stdout(path: Path | None) -> contextlib.AbstractContextManager[TextIO]:
    if path is None:
        return contextlib.nullcontext(sys.stdout)
    return path.open("x", encoding="utf-8")
