import importlib.util
import json
import os
import subprocess
import sys

import jax
import pytest

import tunix_like as tl
from tests import tiny
from tests.learners.test_supervised import PAIRS
from tunix_like.cli.main import main
from tunix_like.diagnostics import random_model

pytestmark = pytest.mark.dry_run

ROWS = [row | {"completion": "yes", "label": True} for row in PAIRS]
SAMPLING = ["--reward=length", "--max_tokens_to_generate=8"]


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG))
    tiny.write_tokenizer(folder, eos_token=tiny.CONTROL[tiny.END], chat_template=tiny.TEMPLATE)
    return folder


@pytest.mark.parametrize(
    ("command", "flags", "phases"),
    [
        ("kto", [], {"reference", "update"}),
        ("reward", ["--lora.rank=2"], {"update"}),
        (
            "distill",
            ["--teacher={model}", "--on_policy_share=1", SAMPLING[1]],
            {"rollout", "update"},
        ),
        ("dapo", SAMPLING, {"weight_sync", "rollout", "update"}),
        (
            "ppo",
            [*SAMPLING, "--eval_data={rows}"],
            {"weight_sync", "rollout", "reference", "critic", "update"},
        ),
    ],
)
def test_a_command_plans_without_weights_and_writes_only_its_plan(
    weightless, tmp_path, capsys, command, flags, phases
):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = [
        "--model={model}",
        "--data={rows}",
        f"--output_dir={tmp_path}/out",
        "--dry_run=L4",
        *flags,
    ]
    main(
        [command, *(flag.format(model=weightless, rows=tmp_path / "rows.jsonl") for flag in flags)]
    )
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["plan.json"]
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    assert plan["fits"] and plan["phases"].keys() - {"setup"} == phases
    assert plan["seconds_per_step"] == pytest.approx(
        sum(phase["seconds"] for phase in plan["phases"].values())
    )
    assert plan["peak_bytes"] == sum(plan["peak_bytes_by_cause"].values())
    assert "The job fits on l4:1" in capsys.readouterr().out


def test_memory_by_cause_is_what_the_weights_imply(weightless):
    with tl.dry_run("a100") as dry_run:
        assert tl.SFTLearner(*tl.load(weightless)).train(ROWS) == []
    causes = dry_run.plan.peak_bytes_by_cause
    size = sum(value.nbytes for value in tiny.weights(tiny.load()[0]).values())
    counters = 4 * (1 + tiny.CONFIG["num_hidden_layers"])
    assert (causes["weights"], causes["gradients"], causes["optimizer state"]) == (
        size,
        size,
        2 * size + counters,
    )


def test_roles_apart_are_counted_apart_and_no_reward_function_is_called(weightless):
    def reward(completions):
        raise AssertionError("a dry run's completions are noise")

    meshes = {"actor": {"fsdp": 2}, "rollout": {"tp": 2, "first_device": 2}}
    with tl.dry_run("h200:4") as dry_run:
        config, cluster = tl.GRPOConfig(max_staleness=1, beta=0), {"role_to_mesh": meshes}
        tiny.rl_learner(tl.load(weightless), None, config, reward, cluster=cluster).train(
            tiny.prompts(4)
        )
    plan = dry_run.plan
    assert (
        plan.phases["rollout"]["mesh"]["tp"] == 2
        and plan.phases["weight_sync"]["collective_bytes"] > 0
    )
    assert not {"KV cache", "gradients"} <= plan.peak_bytes_by_cause.keys()
    assert plan.seconds_per_step < sum(phase["seconds"] for phase in plan.phases.values())


def test_a_job_that_does_not_fit_gets_its_peak_and_what_to_change(tmp_path, capsys):
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 2,
        "dtype": "bfloat16",
    }
    random_model.write_without_weights(tmp_path / "model", tiny.CONFIG | sizes)
    with tl.dry_run("t4") as dry_run:
        tl.SFTLearner(*tl.load(tmp_path / "model")).train([{"text": "w5 w6 w7"}])
    plan, printed = dry_run.plan, capsys.readouterr().out
    assert not plan.fits and plan.peak_bytes > 18 * 2 * 3 * 8192 * 28672 > plan.available_bytes
    assert (
        "does not fit on t4:1" in printed
        and "--lora.rank" in printed
        and "t4:2 or a100:1" in printed
    )


def test_six_devices_shard_over_two_without_a_warning_from_xla(weightless, capfd):
    with tl.dry_run("h100:6") as dry_run:
        tl.SFTLearner(*tl.load(weightless), training_config=tiny.training()).train(ROWS)
    assert dry_run.plan.phases["update"]["mesh"] == {"data": 3, "fsdp": 2, "expert": 1, "tp": 1}
    assert capfd.readouterr().err == ""


def test_each_call_of_train_has_a_plan_of_its_own(weightless):
    with tl.dry_run("t4") as dry_run:
        learner = tl.SFTLearner(
            *tl.load(weightless), training_config=tiny.training(max_steps=1, batch_size=1)
        )
        for length in (500, 20):
            learner.train([{"text": "a" * length}])
    long, short = dry_run.plans
    assert (
        long.batches["update"]["tokens"] >= 500
        and short.peak_bytes < long.peak_bytes
        and not learner.steps_done
    )


def test_gemma_computes_in_float32_on_a_t4(shared, tmp_path):
    (tmp_path / "config.json").write_bytes((shared / "hf/gemma-3-1b-it/config.json").read_bytes())
    tiny.write_tokenizer(tmp_path)
    for target, dtype in {"t4": "float32", "l4": "bfloat16"}.items():
        with tl.dry_run(target):
            assert tl.load(tmp_path)[0].compute_dtype == dtype


def test_real_models_and_those_of_a_dry_run_do_not_mix(weightless, loaded, tmp_path):
    cached = jax.config.values["jax_enable_compilation_cache"]
    with tl.dry_run("t4") as dry_run:
        model, tokenizer = tl.load(weightless)
        with pytest.raises(tl.UserError, match="inside its `with` block"):
            tl.SFTLearner(*loaded).train(ROWS)
        with pytest.raises(tl.UserError, match="no weights to read or export"):
            tl.export(model, tokenizer, tmp_path / "export")
        assert not (tmp_path / "export").exists()
        with pytest.raises(tl.UserError, match="environment or a tree"):
            tl.GRPOLearner(
                tl.RLCluster(model, tokenizer), rollouts=tl.Episodes(tl.Environment)
            ).train(ROWS)
    with pytest.raises(tl.UserError, match="`train` was called"):
        dry_run.plan  # noqa: B018
    with pytest.raises(tl.UserError, match="has no weights"):
        tl.SFTLearner(model, tokenizer).step(ROWS)
    assert tl.SFTLearner(*loaded).step(ROWS)["grad_norm"] > 0
    assert jax.config.values["jax_enable_compilation_cache"] == cached


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for target, extra in {"h100": r"\[dry-run\]", "v5e:8": r"\[tpu\]"}.items():
        with pytest.raises(tl.UserError, match=extra), tl.dry_run(target):
            pass


def test_the_extra_is_silent_on_a_machine_without_a_gpu():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    script = "import tunix_like, jax; jax.devices()"
    assert (
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, check=True
        ).stderr
        == b""
    )
