"""`eval` with the flags that trained. The runs' own evaluations are what it must agree with."""

import csv
import json
import shutil
import tarfile
import weakref
from pathlib import Path

import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.cli import training_flags
from tunix_like.cli.main import main, parse
from tunix_like.config import inputs

ONE_DEVICE = ["--mesh", '{"fsdp": 1}']
REWARDS = """
def size(completions, scale=1):
    return [scale * sum(text.encode()) % 7 for text in completions]

def gold_size(answer):
    return [len(str(gold)) for gold in answer]
"""
ROWS = "q,chosen,rejected\n1+1,two,no\n2+2,it is four,5\n3+3,six,it is nine\n"
HELD_OUT = "q,chosen,rejected\n4+4,eight,no\n5+5,same,same\n=6+6,it is twelve,1\n7+7,14,ten\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tunix_like.runs.run.write_report", lambda *_: None)
    Path("rows.csv").write_text(ROWS)
    Path("held.csv").write_text(HELD_OUT)
    Path("mine.py").write_text(REWARDS)


@pytest.fixture
def evaluate(capsys):
    def run(*flags):
        capsys.readouterr()
        main(["eval", *flags])
        out, said = capsys.readouterr()
        return json.loads(out), said

    return run


def training(*flags, columns='{"prompt": "q"}'):
    data = ["--data", "rows.csv", "--eval_data", "held.csv", "--columns", columns]
    steps = ["--max_steps", "1", "--batch_size", "3", "--learning_rate", "0.01"]
    return [
        "--model",
        str(tiny.folder()),
        *ONE_DEVICE,
        *data,
        *steps,
        *flags,
        "--output_dir",
        "out",
    ]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def assert_agrees(metrics, logged):
    """Every metric that the run logged, but for its timings, has the same value."""
    names = [name.removeprefix("eval/") for name in logged if name.startswith("eval/")]
    names = [name for name in names if not name.startswith("seconds/")]
    assert {"loss", "reward"} & set(names)
    expected = {name: logged[f"eval/{name}"] for name in names}
    assert {name: metrics[name] for name in names} == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_an_rl_runs_flags_give_its_held_out_figures_and_each_rows_scores(evaluate):
    flags = ["--reward", "mine.py:size", "--reward", "mine.py:gold_size", "--lora.rank", "2"]
    flags += ["--reward_weights", "[1, 0.5]", "--reward_options", '{"mine.py:size": {"scale": 3}}']
    flags += ["--temperature", "1.5", "--max_tokens_to_generate", "4", "--num_generations", "2"]
    flags = training(*flags, columns='{"prompt": "q", "answer": "chosen"}')
    main(["drgrpo", *flags])
    before, after = lines_of("out/eval.jsonl")
    written = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    logged = lines_of("out/samples.jsonl")[0]
    assert logged["gold"] == "eight" and logged["scores"]["gold_size"] == 5

    start, said = evaluate(*flags)
    assert_agrees(start, before)
    assert "on the 4 held-out rows of held.csv: the reward of greedy answers." in said
    assert "add --model out/model" in said
    (unused,) = [line for line in said.splitlines() if line.startswith("Not used")]
    assert all(f"--{name}" in unused for name in ("learning_rate", "lora", "temperature"))
    assert "--epsilon" not in unused and "--reward" not in unused

    trained = ["--config", "out/config.yaml", "--model", "out/adapter"]
    both, said = evaluate(*trained, "--compare_to", str(tiny.folder()), "--output", "a.csv")
    assert_agrees(both, after)
    assert both["baseline/reward"] == start["reward"]
    assert both["difference/reward"] == pytest.approx(both["reward"] - start["reward"])
    assert "Measured out/adapter" in said and "95% interval" in said
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        line = list(csv.DictReader(file))[2]
    assert (line["prompt"], line["gold"], line["row"]) == ("'=6+6", "it is twelve", "3")
    assert float(line["reward"]) == float(line["scores/size"]) + 0.5 * 12
    assert {"completion", "baseline/completion", "baseline/scores/size"} <= line.keys()

    other, said = evaluate(
        *trained, "--data", "rows.csv", "--reward", "mine.py:gold_size", "--temperature", "0.5"
    )
    assert other["reward"] == pytest.approx((3 + 10 + 3) / 3)
    assert "all 3 rows of rows.csv: the reward of samples at temperature 0.5" in said
    assert written == {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", ["--max_length", "12", "--reward", "mine.py:gold_size"]),
        ("dpo", ["--beta", "0.3"]),
        ("orpo", []),
        ("kto", []),
        ("reward", []),
        ("distill", ["--alpha", "0.5"]),
    ],
)
def test_a_supervised_runs_flags_give_its_held_out_figures(evaluate, command, flags):
    if command == "distill":
        flags = [*flags, "--teacher", str(tiny.folder(seed=1))]
    if command == "sft":
        flags = [*flags, "--max_tokens_to_generate", "4"]
    main([command, *training(*flags)])
    _, after = lines_of("out/eval.jsonl")
    metrics, said = evaluate("--config", "out/config.yaml", "--model", "out/model")
    assert_agrees(metrics, after)
    assert f"the {command} loss" in said

    metrics, _ = evaluate(*training(*flags), "--model", "out/model", "--output", "rows.jsonl")
    assert_agrees(metrics, after)
    records = lines_of("rows.jsonl")
    assert [record["row"] for record in records] == [1, 2, 3, 4]
    dropped = [record["row"] for record in records if "dropped" in record]
    assert dropped == {"sft": [3], "distill": []}.get(command, [2])
    assert all(("loss" in record) != ("dropped" in record) for record in records)

    if command == "sft":  # Answers are scored on the rows that the loss is measured on.
        assert metrics["reward"] == pytest.approx((5 + 4 + 2) / 3)
        golds = [(record["row"], record.get("gold")) for record in records]
        assert golds == [(1, "eight"), (2, "same"), (3, None), (4, "14")]


def test_the_base_of_a_starting_adapter_is_not_forced_on_the_trained_model(evaluate):
    model, tokenizer = tiny.load(lora=tl.LoRAConfig(rank=2))
    tl.export(model, tokenizer, "start", merge=False)
    main(["dpo", *training("--model", "start", "--base_model", str(tiny.folder(seed=1)))])
    metrics, said = evaluate("--config", "out/config.yaml", "--model", "out/model")
    assert_agrees(metrics, lines_of("out/eval.jsonl")[-1])
    assert "against start" in said


def test_a_rows_loss_is_what_the_model_gives_it_alone(loaded):
    rows = [{"prompt": "1+1", "completion": "two"}, {"prompt": "2", "completion": "it is two"}]
    learner = tl.SFTLearner(*loaded)
    for row, record in zip(rows, tl.evaluate_loss(learner, rows).records, strict=True):
        ids = [*loaded[1].encode(row["prompt"] + row["completion"]), tiny.END]
        (log_probs,) = tl.log_probs(loaded[0], [ids])
        expected = -log_probs[len(row["prompt"]) - 1 :].mean()
        assert record["loss"] == pytest.approx(expected, rel=1e-5)
        assert record["gold"] == row["completion"]


def test_two_models_are_never_in_memory_together(evaluate, monkeypatch):
    load = tl.load
    weights = []

    def load_alone(*arguments, **options):
        assert not any(weight() is not None for weight in weights)
        model, tokenizer = load(*arguments, **options)
        weights.extend(weakref.ref(v.get_value()) for v in model.variables().values())
        return model, tokenizer

    monkeypatch.setattr(tl, "load", load_alone)
    flags = ["--model", str(tiny.folder()), "--compare_to", str(tiny.folder(seed=1)), *ONE_DEVICE]
    flags += ["--data", "held.csv", "--columns", '{"prompt": "q"}']
    losses, _ = evaluate(*flags)
    assert losses["difference/loss"] == pytest.approx(losses["loss"] - losses["baseline/loss"])
    assert (
        losses["difference/loss_low"] < losses["difference/loss"] < losses["difference/loss_high"]
    )
    # The rows have no `answer`, so the gold is what SFT would train on.
    evaluate(*flags, "--reward", "exact_match", "--max_tokens_to_generate", "4", "--output", "a")
    assert [record["gold"] for record in lines_of("a")] == ["eight", "same", "it is twelve", "14"]
    assert len(weights) == 4 * len(tiny.weights(load(tiny.folder(), mesh=tiny.ONE_DEVICE)[0]))


def test_a_base_model_gets_a_template_and_other_tokens_are_pointed_out(evaluate):
    base = shutil.copytree(tiny.folder(), Path("base"))
    tiny.write_tokenizer(base, eos_token="<|endoftext|>")
    flags = ["--model", "base", "--compare_to", str(tiny.folder()), *ONE_DEVICE, "--chat"]
    flags += ["--data", "held.csv", "--columns", '{"prompt": "q"}']
    metrics, said = evaluate(*flags, "--added_tokens", "eight", "--max_steps", "5")
    assert "difference/loss" in metrics and "different tokens" in said


@pytest.mark.parametrize("command", training_flags.training_commands())
def test_the_config_of_every_training_command_is_taken_and_recognised(command):
    flags = ["--model", "start", "--data", "a", "--output_dir", "out", "--lora.rank", "2"]
    flags += ["--coordinator", "host:1", "--num_processes", "2", "--process_id", "0"]
    flags += ["--teacher", "t"] if command == "distill" else []
    Path("config.yaml").write_text(parse([command, *flags]).yaml)
    job = parse(["eval", "--config", "config.yaml", "--model", "trained"])
    assert job[inputs.ModelArguments] == inputs.ModelArguments(model="trained")
    assert job.training_flags.commands == [command]
    assert job.training_flags.starting_model == "start"


def test_the_config_of_an_earlier_release_is_taken(evaluate):
    with tarfile.open(Path(__file__).parents[1] / "data/format1.tar.xz") as archive:
        archive.extractall(filter="data")
    metrics, _ = evaluate("--config", "sft/config.yaml", "--model", "sft/model")
    assert metrics["loss"] == pytest.approx(lines_of("sft/eval.jsonl")[-1]["eval/loss"], rel=1e-3)
    metrics, said = evaluate("--config", "ppo/config.yaml", "--model", "ppo/model")
    assert metrics["reward"] == metrics["rewards/size"] and "greedy" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learnig_rate", "1"], "Unknown flag --learnig_rate. Did you mean --learning_rate?"),
        (["--config", "typo.yaml"], "There is no setting 'betta'"),
        (["--batch_size", "many"], "--batch_size: Expected"),
        (["--output", "rows.csv"], "rows.csv already exists"),
        (["--output", "a.xlsx"], ".jsonl or .csv"),
        (["--compare_to", "./absent"], "no model folder"),
        (["--method", "dpo"], "Give --reference"),
        (["--method", "kto", "--beta", "0.2"], "Give --reference"),
        (["--method", "distill"], "Give --teacher"),
        (["--method", "dpo", "--reward", "exact_match"], "Leave out the reward"),
        (["--reward_weights", "2"], "reward_weights would have no effect"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_is_loaded(capsys, monkeypatch, flags, message):
    monkeypatch.setattr(tl, "load", None)
    Path("typo.yaml").write_text("betta: 0\n")
    with pytest.raises(SystemExit, match="2"):
        main(["eval", "--model", "m", "--data", "sums", *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("rows.csv").read_text() == ROWS
