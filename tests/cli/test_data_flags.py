"""Weights, settings of one source, `--eval_fraction` and `--system_prompt`."""

import json
import re
from pathlib import Path

import pytest

import tunix_like as tl
from tests import tiny
from tunix_like.cli.data import load_rows, load_training_rows
from tunix_like.cli.main import main, parse
from tunix_like.config import inputs

A = '{"path": "a.csv", "weight": 1}'
B = '{"path": "b.csv", "weight": 3, "columns": {"prompt": "q", "completion": "r", "r": []}}'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("prompt,completion\n" + "".join(f"a{i:02},x\n" for i in range(20)))
    Path("b.csv").write_text("q,r\n" + "".join(f"b{i:02},y\n" for i in range(10)))
    Path("en.txt").write_text("one\n")
    Path("de.txt").write_text("eins\n")


def arguments(*flags):
    return parse(["sft", "--model", "m", *flags])[inputs.TrainingData]


def load(*flags):
    return load_training_rows(arguments(*flags))


def test_sources_have_their_own_weights_and_columns_also_in_the_saved_config():
    flags = ["--data", A, "--data", B]
    rows, held_out = load(*flags)
    assert held_out is None and len(rows) == 77
    assert [row["completion"] for row in rows][:8] == list("xyyyxyyy")
    Path("config.yaml").write_text(parse(["sft", "--model", "m", *flags]).yaml)
    assert list(load("--config", "config.yaml")[0]) == list(rows)
    assert len(load_rows(arguments(*flags).data, arguments(*flags))) == 30


def test_aligned_files_are_a_source_by_themselves_and_as_a_path():
    aligned = {"source": "en.txt", "reference": "de.txt"}
    own = {"path": aligned, "prompt_template": "Translate: {source}"}
    rows, _ = load("--data", json.dumps(aligned), "--data", json.dumps(own))
    assert [row["prompt"] for row in rows] == ["one", "Translate: one"]


def test_the_system_prompt_reaches_files_tasks_and_held_out_rows_unless_a_source_has_its_own():
    without = '{"path": "a.csv", "system_prompt": ""}'
    rows, held_out = load(
        *("--data", "a.csv", "--data", "sums", "--data", without),
        *("--eval_data", "sums:test", "--system_prompt", "Rule: be brief."),
    )
    for row in (rows[0], rows[20], held_out[0]):
        assert row["prompt"][0] == {"role": "system", "content": "Rule: be brief."}
    assert rows[-1]["prompt"] == "a19"


def test_eval_fraction_holds_out_what_split_does_whatever_the_seed_and_the_system_prompt(capsys):
    expected = [row.where for row in tl.data.split(tl.data.read("a.csv"), 0.3)[1]]
    for flags in ([], ["--seed", "5"], ["--system_prompt", "Hi."]):
        rows, held_out = load("--data", "a.csv", "--eval_fraction", "0.3", *flags)
        assert [row.where for row in held_out] == expected and len(rows) == 20 - len(expected)
        assert f"Holding out {len(expected)} of the 20 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([A, "--data", "a.csv"], "Give a weight to every source"),
        (["a.csv", "--eval_data", A], "A weight would have no effect in --eval_data"),
        (['{"path": "a.csv", "wieght": 2}'], "no setting 'wieght'. Did you mean 'weight'?"),
        (['{"file": "a.csv", "weight": 2}'], 'needs a "path"'),
        (['{"path": "a.csv", "columns": "a"}'], "'columns' must be a mapping"),
        (['{"path": "a.csv", "weight": -1}'], "above 0, but is -1"),
        (["a.csv", "--eval_fraction", "10"], "between 0 and 1, but is 10"),
        (["a.csv", "--eval_fraction", "0.1", "--eval_data", "a.csv"], "not both"),
        (["a.csv", "--streaming"], "--streaming would have no effect"),
    ],
)
def test_a_bad_flag_is_one_line(flags, message):
    with pytest.raises(tl.UserError, match=re.escape(message)):
        load("--data", *flags)


def test_a_mixed_run_with_a_held_out_share_resumes_to_the_same_losses():
    def train(folder, steps):
        data = ["--data", A, "--data", B, "--eval_fraction", "0.3"]
        model = ["--model", str(tiny.folder()), "--mesh", '{"fsdp": 1}', "--output_dir", folder]
        rate = ["--learning_rate", "0.01", "--schedule", "constant", "--warmup_steps", "0"]
        main(["sft", *data, *model, *rate, "--batch_size", "4", "--max_steps", str(steps)])
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        metrics = list(map(json.loads, lines))
        return [step["loss"] for step in metrics], metrics[-1]["eval/loss"]

    train("resumed", 2)
    assert train("resumed", 5) == train("unbroken", 5)
