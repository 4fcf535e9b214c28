import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs, tiny
from tests.interfaces import host

pytestmark = pytest.mark.interfaces
ROOT = Path(__file__).parents[2]


def run_two_hosts(task, *arguments, environments=({}, {}), status=0):
    """What each host printed last."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = {
        name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"
    }
    common |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    processes = []
    try:
        for i, own in enumerate(environments):
            command = [
                sys.executable,
                "-m",
                "tests.interfaces.host",
                task,
                *map(str, (port, i, *arguments)),
            ]
            processes.append(
                subprocess.Popen(
                    command, cwd=ROOT, env=common | own, stdout=subprocess.PIPE, text=True
                )
            )
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status, status]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_on_a_second_run_both_hosts_compile_or_neither_does(tmp_path, variable):
    def cache_hits(*folders, keys="alike"):
        environments = [{variable: str(tmp_path / name)} for name in folders]
        return run_two_hosts("compile_a_program", keys, environments=environments)

    assert cache_hits("a", "b") == [False, False]
    assert cache_hits("a", "b") == [False, False]
    assert cache_hits("a", "a") == [True, True]
    for _ in range(2):
        assert cache_hits("a", "a", keys="own") == [False, False]


def test_a_signal_to_one_host_has_both_leave_an_evaluation_and_save(folder, tmp_path):
    assert run_two_hosts("train_until_signalled", folder, tmp_path, status=143) == [1, 1]
    assert json.loads((tmp_path / "checkpoints/1/state/metadata").read_text())["evaluated_at"] == 0


def test_a_reward_model_scores_as_on_one_host_and_a_signal_ends_a_hung_reward(folder, tmp_path):
    expected = host.mean_score(folder, mesh=tiny.ONE_DEVICE)
    assert run_two_hosts("score_and_hang", folder, tmp_path, status=143) == pytest.approx(
        [expected] * 2, rel=1e-4
    )
    assert expected != 0 and (tmp_path / "checkpoints/1").is_dir()


def test_a_log_that_the_first_host_cannot_write_has_both_save_and_stop(folder, tmp_path):
    errors = run_two_hosts("fill_the_first_hosts_disk", folder, tmp_path)
    assert all("No space left on device" in error for error in errors)
    assert (tmp_path / "checkpoints/1").is_dir()


def test_the_loss_of_a_host_ends_the_other_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--num_processes", "2"]
    flags = jobs.flags(
        "sft", tmp_path, "--max_steps", "9999", "--checkpoint_every", "9999", "--progress", "false"
    )
    first, second = (
        jobs.start([*flags, *joining, "--process_id", str(i)], tmp_path / "run") for i in range(2)
    )
    with first, second:
        jobs.wait_for(lambda: len(jobs.logged(tmp_path / "run")) > 2, first)
        second.kill()
        errors = first.communicate(timeout=300)[1]
    assert first.returncode == 2 and "Traceback" not in errors
    assert errors.splitlines()[-1].startswith(
        "tunix-like: error: Another host of this job has stopped"
    )
