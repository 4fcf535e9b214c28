import json
import resource
import signal
import socket

import numpy as np
import pytest

import tunix_like as tl
from tests import jobs, tiny
from tests.learners.test_rl_family import ROWS
from tests.learners.test_supervised import PAIRS


def sft(output, mesh=tiny.ONE_DEVICE, rows=PAIRS, model=None, **options):
    loaded = tiny.load(model, mesh=mesh)
    config = tiny.training(
        **{"output_dir": str(output), "batch_size": 3, "learning_rate": 1e-3, "max_steps": 2} | options
    )
    tl.SFTLearner(*loaded, training_config=config).train(rows)
    return tiny.weights(loaded[0])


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
    (rest, resumed, learner), (history, unbroken, _) = run(tmp_path / "a", 4), run(tmp_path / "b", 4)
    tiny.assert_close(resumed, unbroken, 0)
    assert [[m[name] for name in ("kl", "beta", "critic/loss")] for m in rest] == [
        [m[name] for name in ("kl", "beta", "critic/loss")] for m in history[2:]
    ]
    assert all("lora" in name for part in learner._arrays()["model"]["weights"].values() for name in part) == bool(lora)
    assert run(tmp_path / "a", 4)[0] == []


def test_a_checkpoint_from_eight_devices_resumes_on_two(tmp_path):
    sft(tmp_path / "a", {"fsdp": 4, "tp": 2})
    tiny.assert_close(sft(tmp_path / "a", {"fsdp": 2}, max_steps=4), sft(tmp_path / "b", max_steps=4), 1e-4)
    assert [line["step"] for line in jobs.logged(tmp_path / "a")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.1}, "learning_rate was 0.001 and is 0.1"),
        ({"rows": PAIRS[::-1]}, "first rows"),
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
    with pytest.raises(tl.UserError, match="reward options was"):
        run(target=3)


def test_more_epochs_go_on_where_a_short_last_batch_ended_and_a_spent_learner_says_so(loaded, tmp_path):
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
        tiny.rl_learner(loaded, rewards=lambda completions: 1 / 0, output_dir=str(tmp_path)).train(ROWS)
    assert len(tiny.rl_learner(loaded, output_dir=str(tmp_path)).train(ROWS)) == 1


def test_a_newer_format_is_refused(tmp_path):
    sft(tmp_path)
    path = tmp_path / "checkpoints/2/state/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(tl.UserError, match="newer release"):
        sft(tmp_path)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (None, tl.UserError)]
)
def test_a_signal_or_a_failing_reward_saves_before_the_run_stops_and_a_live_folder_is_refused(
    loaded, tmp_path, number, raised
):
    def make(loaded):
        return tiny.rl_learner(loaded, rewards=reward, output_dir=str(tmp_path), max_steps=9, batch_size=4)

    def reward(completions):
        if learner.steps_done == 2:
            with pytest.raises(tl.UserError, match="still running"):
                make(tiny.load()).train(ROWS)
            signal.raise_signal(number)
        return tiny.share_of_letters(completions)

    with pytest.raises(raised):
        (learner := make(loaded)).train(ROWS)
    assert (tmp_path / "checkpoints" / str(3 if number else 2)).is_dir()


def test_a_full_disk_leaves_the_last_checkpoint_good(tmp_path):
    sft(tmp_path / "a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(tl.UserError, match=r"could not be written.*The one before it is intact"):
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
            jobs.start([*arguments, "--coordinator", address, "--num_processes", "2", "--process_id", str(i)], output)
            for i in range(2)
        ]

    processes = launch()
    jobs.wait_for(lambda: (output / "checkpoints/2").exists(), processes[0])
    for process in processes:
        process.kill()
        errors = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, errors
    first, second = map(jobs.finish, launch())
    assert "Going on from step" in first and "step 6/6" not in second
    jobs.finish(jobs.start(arguments, tmp_path / "one"))
    two, one = (
        [[line["loss"], line["grad_norm"]] for line in jobs.logged(folder)] for folder in (output, tmp_path / "one")
    )
    np.testing.assert_allclose(two, one, rtol=1e-3, atol=1e-6)
    tiny.assert_close(*(tiny.weights(tiny.load(folder / "model")[0]) for folder in (output, tmp_path / "one")), 1e-3)
