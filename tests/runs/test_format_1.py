"""Run folders that release 0.1.0 wrote still resume and report.

The archive holds a tiny model, its rows and reward, and each job after two steps with the flags
below, without its report and TensorBoard events. `expected.json` has what that release logged when
it went on to step 4.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests import jobs, tiny
from tunix_like.cli.main import main

COMMON = ["--model", "base", "--data", "rows.jsonl", "--batch_size", "4", "--learning_rate", "1e-3"]
SAMPLING = ["--reward", "reward.py:size", "--max_tokens_to_generate", "8", "--num_generations", "4"]
JOBS = {
    "sft": [
        "--lora.rank",
        "2",
        "--eval_data",
        "rows.jsonl",
        "--eval_every",
        "2",
        "--patience",
        "5",
    ],
    "grpo": SAMPLING,
    "ppo": [*SAMPLING, "--num_iterations", "1", "--kl_target", "0.1"],
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "data/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run(name, steps, *more):
    main(
        [
            name,
            *COMMON,
            *JOBS[name],
            "--mesh",
            '{"fsdp": 1}',
            "--max_steps",
            str(steps),
            "--output_dir",
            name,
            *more,
        ]
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_run_goes_on_as_it_would_have_in_its_own_release(name):
    main(["report", name])
    assert "loss" in Path(name, "report.html").read_text()

    run(name, 3)
    run(name, 4)  # from a checkpoint in the current format
    expected = json.loads(Path("expected.json").read_text())[name]
    logged = [{key: line[key] for key in expected[0]} for line in jobs.logged(Path(name))]
    assert logged == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in expected]


def test_its_stored_recipe_still_runs_and_its_job_is_still_compared(capsys):
    main(["sft", "--config", "sft/config.yaml"])
    assert "Nothing was trained" in capsys.readouterr().err

    rows = Path("rows.jsonl").read_text().splitlines(keepends=True)
    Path("rows.jsonl").write_text("".join(rows[1:]))
    with pytest.raises(SystemExit):
        run("sft", 3)
    assert "the data had 20 rows and has 19" in capsys.readouterr().err
    run("sft", 3, "--allow_changes")
    assert len(jobs.logged(Path("sft"))) == 3


@pytest.mark.parametrize("name", ["sft", "ppo"])
def test_its_checkpoint_loads_as_the_model_that_it_exported(name):
    main([name, "--config", f"{name}/config.yaml"])  # This exports the checkpoint's model.
    token_ids = np.arange(3, 40)[None]
    logits = [tiny.load(f"{name}/{path}")[0](token_ids) for path in ("checkpoints/2", "model")]
    np.testing.assert_allclose(*logits, atol=1e-5)
    assert np.abs(logits[0] - tiny.load("base")[0](token_ids)).max() > 1e-3


def test_a_branch_from_its_checkpoint_goes_on_as_the_run_would_have():
    main(["sft", "--branch_from", "sft/checkpoints/2", "--max_steps", "4", "--output_dir", "b"])
    expected = json.loads(Path("expected.json").read_text())["sft"]
    losses = [line["loss"] for line in jobs.logged(Path("b"))]
    assert losses == pytest.approx([line["loss"] for line in expected], rel=1e-4)
