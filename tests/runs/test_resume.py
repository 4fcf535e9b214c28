import contextlib
import errno
import itertools
import json
import os
import resource
import signal
import socket
import threading
import time

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from orbax.checkpoint import future

import tunix_like as tl
from tests import jobs, tiny
from tests.learners.test_rl_family import ROWS
from tests.learners.test_supervised import PAIRS
from tunix_like.runs import checksums
from tunix_like.runs.checkpoint_writer import CheckpointWriter


def sft(output, mesh=tiny.ONE_DEVICE, rows=PAIRS, model=None, **options):
    loaded = tiny.load(model, mesh=mesh)
    config = tiny.training(
        **{"output_dir": str(output), "batch_size": 3, "learning_rate": 1e-3, "max_steps": 2}
        | options
    )
    tl.SFTLearner(*loaded, training_config=config).train(rows)
    return tiny.weights(loaded[0])


def saved_steps(output):
    return sorted(
        int(path.name) for path in (output / "checkpoints").iterdir() if path.name.isdigit()
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.interfaces
@pytest.mark.parametrize("command", ["sft", "grpo"])
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(command, tmp_path):
    assert jobs.kill_and_resume(command, tmp_path, kills=2) >= 1


@pytest.mark.smoke
@pytest.mark.parametrize("lora", [None, tl.LoRAConfig(rank=2)])
def test_ppo_resumes_with_its_critic_its_coefficient_and_its_reference(tmp_path, lora):
    def run(output, steps):
        config = tl.PPOConfig(num_iterations=1, num_generations=8, kl_target=0.1, kl_horizon=32)
        learner = tiny.rl_learner(
            tiny.load(lora=lora),
            tl.PPOLearner,
            config,
            output_dir=str(output),
            max_steps=steps,
            batch_size=4,
            learning_rate=1e-2,
        )
        return learner.train(ROWS), tiny.weights(learner.model), learner

    run(tmp_path / "a", 2)
    (rest, resumed, learner), (history, unbroken, _) = (
        run(tmp_path / "a", 4),
        run(tmp_path / "b", 4),
    )
    tiny.assert_close(resumed, unbroken, 0)
    assert [[m[name] for name in ("kl", "beta", "critic/loss")] for m in rest] == [
        [m[name] for name in ("kl", "beta", "critic/loss")] for m in history[2:]
    ]
    assert all(
        "lora" in name
        for part in learner.train_state.arrays()["model"]["weights"].values()
        for name in part
    ) == bool(lora)
    assert run(tmp_path / "a", 4)[0] == []


def test_a_checkpoint_from_eight_devices_resumes_on_two(tmp_path):
    sft(tmp_path / "a", {"fsdp": 4, "tp": 2})
    tiny.assert_close(
        sft(tmp_path / "a", {"fsdp": 2}, max_steps=4), sft(tmp_path / "b", max_steps=4), 1e-4
    )
    assert [line["step"] for line in jobs.logged(tmp_path / "a")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.1}, "learning_rate was 0.001 and is 0.1"),
        ({"rows": PAIRS[1:]}, "rows that were trained on are changed"),
        ({"model": "other"}, "starting weights"),
    ],
)
def test_another_jobs_folder_is_refused_and_left_untouched(tmp_path, change, message):
    sft(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(tl.UserError, match=message):
        sft(tmp_path, **{"model": tiny.folder(seed=1)} if "model" in change else change)
    assert contents(tmp_path) == before


def test_a_run_with_checkpoints_elsewhere_cannot_take_over_another_runs_folder(tmp_path):
    sft(tmp_path / "a", checkpoint_dir=tmp_path / "saved")
    sft(tmp_path / "b", learning_rate=0.1)
    before = contents(tmp_path)
    for output, saved in [("b", "saved"), ("a", "empty")]:
        with pytest.raises(tl.UserError, match="another job"):
            sft(tmp_path / output, checkpoint_dir=tmp_path / saved, max_steps=3)
    assert contents(tmp_path) == before


def test_the_seed_under_lora_and_a_rewards_options_belong_to_the_job(tmp_path):
    def run(seed=7, target=2):
        loaded, reward = tiny.load(lora=tl.LoRAConfig(rank=2)), tl.scorer("length", target=target)
        tiny.rl_learner(loaded, rewards=reward, output_dir=tmp_path, seed=seed).train(ROWS)

    run()
    with pytest.raises(tl.UserError, match="seed was 7 and is 8"):
        run(seed=8)
    with pytest.raises(tl.UserError, match="options of a reward have changed"):
        run(target=3)


def test_more_epochs_go_on_where_a_short_last_batch_ended_and_a_spent_learner_says_so(
    loaded, tmp_path
):
    for epochs in (1, 2):
        sft(tmp_path, rows=PAIRS[:4], max_steps=None, num_epochs=epochs)
    tokens = [line["tokens"] for line in jobs.logged(tmp_path)]
    assert len(tokens) == 4 and sum(tokens[:2]) == sum(tokens[2:])
    learner = tl.SFTLearner(*loaded, training_config=tiny.training())
    learner.train(PAIRS)
    with pytest.raises(tl.UserError, match="has taken its 1 steps"):
        learner.train(PAIRS)


def test_a_job_that_failed_before_its_first_step_does_not_hold_the_folder(loaded, tmp_path):
    with pytest.raises(tl.UserError, match="ZeroDivisionError"):
        tiny.rl_learner(loaded, rewards=lambda completions: 1 / 0, output_dir=str(tmp_path)).train(
            ROWS
        )
    assert len(tiny.rl_learner(loaded, output_dir=str(tmp_path)).train(ROWS)) == 1


def test_a_newer_format_is_refused(tmp_path):
    sft(tmp_path)
    path = tmp_path / "checkpoints/2/state/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    checksums.write(epath.Path(path.parents[1]))
    with pytest.raises(tl.UserError, match="newer release"):
        sft(tmp_path)


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (None, tl.UserError)],
)
def test_a_signal_or_a_failing_reward_saves_before_the_run_stops_and_a_live_folder_is_refused(
    loaded, tmp_path, number, raised
):
    def make(loaded):
        return tiny.rl_learner(
            loaded, rewards=reward, output_dir=str(tmp_path), max_steps=9, batch_size=4
        )

    def reward(completions):
        if learner.steps_done == 2:
            with pytest.raises(tl.UserError, match="still running"):
                make(tiny.load()).train(ROWS)
            signal.raise_signal(number)
        return tiny.share_of_letters(completions)

    with pytest.raises(raised):
        (learner := make(loaded)).train(ROWS)
    assert saved_steps(tmp_path) == [2]


def signal_in_update(learner, step):
    """Has SIGTERM arrive in the middle of that step's update."""
    update = learner.trainer.step

    def signalled(*arguments):
        if learner.steps_done + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return update(*arguments)

    learner.trainer.step = signalled


def signal_in_evaluation(learner, step):
    """Has SIGTERM arrive after the first batch of that step's evaluation."""
    evaluate = learner.trainer.evaluate

    def signalled(*arguments):
        metrics = evaluate(*arguments)
        if learner.steps_done == step:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("The evaluation went on after the signal.")
        return metrics

    learner.trainer.evaluate = signalled


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("arrange_signal", [signal_in_update, signal_in_evaluation])
def test_a_signal_does_not_wait_for_an_evaluation_which_is_made_up_for_once(
    tmp_path, arrange_signal, step
):
    def make(output):
        options = {
            "batch_size": 3,
            "learning_rate": 1e-3,
            "max_steps": 4,
            "eval_every": 2,
            "keep_best": True,
        }
        return tl.SFTLearner(
            *tiny.load(), training_config=tiny.training(output_dir=output, **options)
        )

    def evaluations(output):
        lines = map(json.loads, (output / "eval.jsonl").read_text().splitlines())
        return [(line["step"], line["eval/loss"]) for line in lines]

    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    make(unbroken).train(PAIRS, PAIRS)
    learner = make(broken)
    arrange_signal(learner, step)
    with pytest.raises(SystemExit, match="143"):
        learner.train(PAIRS, PAIRS)
    assert saved_steps(broken) == [step]
    assert evaluations(broken) == evaluations(unbroken)[: step // 2]

    for _ in range(2):
        make(broken).train(PAIRS, PAIRS)
        assert evaluations(broken) == evaluations(unbroken)
        assert jobs.outcome(broken) == jobs.outcome(unbroken)


def test_a_rollout_that_a_signal_cuts_short_leaves_no_trace_in_the_resumed_run(tmp_path):
    def make(output, steps):
        options = {"output_dir": output, "max_steps": steps, "batch_size": 4, "learning_rate": 1e-2}
        return tiny.rl_learner(tiny.load(), config=tl.GRPOConfig(beta=0.1), **options)

    def saved_state(output):
        state = json.loads((output / "checkpoints/2/state/metadata").read_text())
        return {name: state[name] for name in ("step", "trainers", "used_rows", "longest_sequence")}

    def signalled(steps):
        if learner.steps_done == 2:
            with contextlib.suppress(Exception):
                signal.raise_signal(signal.SIGTERM)
            pytest.fail("The rollout went on after the signal.")
        return collate(steps)

    learner = make(tmp_path / "broken", 4)
    collate, learner.collate_fn = learner.collate_fn, signalled
    with pytest.raises(SystemExit):
        learner.train(ROWS)
    make(tmp_path / "short", 2).train(ROWS)
    assert saved_state(tmp_path / "broken") == saved_state(tmp_path / "short")

    for name in ("broken", "unbroken"):
        make(tmp_path / name, 4).train(ROWS)
    assert jobs.outcome(tmp_path / "broken") == jobs.outcome(tmp_path / "unbroken")


def test_an_async_run_is_saved_while_its_rollout_is_still_under_way(loaded, tmp_path):
    def reward(completions):
        if next(calls) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            deadline = time.monotonic() + 60
            while not saved_steps(tmp_path) and time.monotonic() < deadline:
                time.sleep(0.01)
            saved_during_rollout.extend(saved_steps(tmp_path))
        return tiny.share_of_letters(completions)

    calls, saved_during_rollout = itertools.count(), []
    config = tl.GRPOConfig(max_staleness=1)
    with pytest.raises(SystemExit):
        tiny.rl_learner(
            loaded, config=config, rewards=reward, output_dir=tmp_path, max_steps=3
        ).train(ROWS)
    assert saved_during_rollout in ([1], [2])


def test_a_save_may_take_far_longer_than_orbax_allows_by_default(tmp_path, monkeypatch):
    wait, limits = future.ChainedFuture.result, []

    def recording(self, timeout=None):
        limits.append(timeout)
        return wait(self, timeout)

    monkeypatch.setattr(future.ChainedFuture, "result", recording)
    with contextlib.closing(CheckpointWriter(epath.Path(tmp_path), keep=2)) as checkpoints:
        checkpoints.save(1, {"weight": jnp.ones(3)}, {}, {})
    assert min(limit for limit in limits if limit) > 12 * 60 * 60


@pytest.mark.parametrize(
    ("failure", "cause", "is_full"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "No space left on device", True),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), "quota exceeded", True),
        (
            ValueError("Failed writing: No space left on device [os_error_code='28']"),
            "left on device. ",
            True,
        ),
        (
            ValueError(
                "Failed writing [OS error 28: No space left on device] [source locations='x']"
            ),
            "device].",
            True,
        ),
        (
            ValueError("RESOURCE_EXHAUSTED: Too many requests [http_response_code='429']"),
            "many requests. ",
            False,
        ),
        (PermissionError(errno.EACCES, os.strerror(errno.EACCES)), "Permission denied", False),
        (TimeoutError(), "TimeoutError", False),
    ],
)
def test_a_failed_save_names_its_cause_and_asks_for_room_only_on_a_full_disk(
    tmp_path, monkeypatch, failure, cause, is_full
):
    def fail(*_, **__):
        raise RuntimeError("The commit failed.") from failure

    with contextlib.closing(CheckpointWriter(epath.Path(tmp_path), keep=2)) as checkpoints:
        monkeypatch.setattr(ocp.CheckpointManager, "save", fail)
        with pytest.raises(tl.UserError) as raised:
            checkpoints.save(1, {"weight": jnp.ones(3)}, {}, {})
    message = str(raised.value)
    assert cause in message
    assert ("Make room" in message) == is_full
    assert "The one before it" not in message


def test_a_full_disk_leaves_the_last_checkpoint_good(tmp_path):
    sft(tmp_path / "a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(
            tl.UserError, match=r"could not be written.*File too large.*The one before it is intact"
        ):
            sft(tmp_path / "a", max_steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    tiny.assert_close(sft(tmp_path / "a", max_steps=4), sft(tmp_path / "b", max_steps=4), 0)


@pytest.mark.interfaces
@pytest.mark.parametrize("command", ["sft", "grpo"])
def test_two_hosts_are_killed_resume_and_give_one_processes_losses(command, tmp_path):
    arguments, output = jobs.flags(command, tmp_path, "--max_steps", "6"), tmp_path / "two"

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        return [
            jobs.start(
                [
                    *arguments,
                    "--coordinator",
                    address,
                    "--num_processes",
                    "2",
                    "--process_id",
                    str(i),
                ],
                output,
            )
            for i in range(2)
        ]

    processes = launch()
    jobs.wait_for(lambda: (output / "checkpoints/2").exists(), processes[0])
    for process in processes:
        process.kill()
    for process in processes:
        errors = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, errors
    first, second = map(jobs.finish, launch())
    assert "Going on from step" in first and "step 6/6" not in second
    jobs.finish(jobs.start(arguments, tmp_path / "one"))
    two, one = (
        [[line["loss"], line["grad_norm"]] for line in jobs.logged(folder)]
        for folder in (output, tmp_path / "one")
    )
    np.testing.assert_allclose(two, one, rtol=1e-3, atol=1e-6)
    tiny.assert_close(
        *(tiny.weights(tiny.load(folder / "model")[0]) for folder in (output, tmp_path / "one")),
        1e-3,
    )
