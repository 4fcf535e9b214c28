import json
import time

import jax
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like import profiling
from tunix_like.cli.main import main
from tunix_like.devices import hosts


@pytest.mark.smoke
def test_a_steps_time_is_split_by_phase_and_its_trace_names_them(loaded, tmp_path):
    def slow(completions):
        # The reference runs meanwhile, and this time is to be the host's alone.
        hosts.wait_for_background_work()
        time.sleep(0.2)
        return tiny.share_of_letters(completions)

    learner, rows = tiny.rl_learner(loaded, rewards=slow), tiny.prompts(4)
    learner.step(rows)
    with tl.profile() as profile:
        learner.step(rows)
        time.sleep(0.1)
    found = profile.summary()
    assert set(found.phases) == {
        "weight_sync",
        "rollout",
        "reward",
        "reference",
        "update",
        "compile",
    }
    assert found.phases["reward"] >= 0.2 and found.host >= 0.2 and found.unaccounted >= 0.09
    assert 0 < found.device <= sum(found.phases.values()) - 0.2 and found.peak_memory > 2**26
    profile.export_trace(tmp_path / "trace.json")
    names = {
        event.get("name")
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {"rollout", "reward", "reference", "update"} <= names


def test_compilation_is_taken_out_of_the_phase_that_it_falls_in():
    def slow_to_trace(x):
        hosts.wait_for_background_work()
        time.sleep(0.2)
        return x + 1

    with tl.profile() as profile, profiling.phase("update"):
        jax.jit(lambda x: jax.jit(slow_to_trace)(x))(1.0)
        with pytest.raises(tl.UserError, match="after its `with` block"):
            profile.summary()
    found = profile.summary()
    assert found.phases["compile"] >= 0.2 and sum(found.phases.values()) <= found.wall


def test_the_flag_profiles_a_few_steps_of_training_and_all_of_another_command(
    folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", str(folder), "--profile", "--mesh", '{"fsdp": 1}']
    main(
        [
            "sft",
            *flags,
            "--data",
            "sums",
            "--max_steps",
            "6",
            "--batch_size",
            "2",
            "--output_dir",
            "run",
        ]
    )
    assert (
        "Steps 3 to 5:\nwall" in capsys.readouterr().err and (tmp_path / "run/trace.json").exists()
    )
    main(["generate", *flags, "--prompt", "Hi", "--max_tokens_to_generate", "4"])
    assert "\nrollout " in capsys.readouterr().err and len(list(tmp_path.glob("trace-*.json"))) == 1
