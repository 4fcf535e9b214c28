"""Later commands never take a run's training rows for held-out ones."""

import json

import pytest

from tests import tiny
from tunix_like.cli.main import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its output folder is inside its data folder."""
    data = tmp_path_factory.mktemp("data")
    (data / "a.csv").write_text("text,completion\n" + "".join(f"{i},yes\n" for i in range(40)))
    flags = [f"--model={tiny.folder()}", '--mesh={"fsdp": 1}', f"--data={data}", "--max_steps=4"]
    flags += ["--prompt_template=A: {text}", "--eval_fraction=0.2", "--checkpoint_every=1"]
    main(["sft", *flags, f"--output_dir={data}/out"])
    return data / "out"


def measured_rows(run, output, *flags):
    main(["eval", f"--config={run}/config.yaml", f"--output={output}", *flags])
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_another_prompt_template_keeps_the_runs_held_out_rows(run, tmp_path):
    before = measured_rows(run, tmp_path / "a.jsonl")
    after = measured_rows(run, tmp_path / "b.jsonl", "--prompt_template=B: {text}")
    assert [row["prompt"] for row in after] == [row["prompt"].replace("A", "B") for row in before]


def test_a_larger_fraction_than_the_runs_is_refused(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        measured_rows(run, tmp_path / "a.jsonl", "--eval_fraction=0.5")
    assert "would take rows that the model has learned" in capsys.readouterr().err


def test_a_branch_with_a_larger_fraction_counts_the_rows_that_were_trained_on(
    run, tmp_path, capsys
):
    branch = [f"--branch_from={run}/checkpoints/3", f"--output_dir={tmp_path}"]
    main(["sft", *branch, "--eval_fraction=0.5"])
    assert "held-out rows were trained on before" in capsys.readouterr().err


def test_a_rerun_that_trains_nothing_leaves_the_runs_settings(run):
    files = [run / "config.yaml", run / "settings.json"]
    before = [file.read_text() for file in files]
    main(["sft", f"--config={run}/config.yaml", "--eval_every=1"])
    assert [file.read_text() for file in files] == before
