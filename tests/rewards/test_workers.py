"""Reward functions in worker processes that hang, die or outlive the run."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tunix_like as tl
from tunix_like import background
from tunix_like.rewards.workers import with_timeout

pytestmark = pytest.mark.filterwarnings("ignore:.*timed out or died")


def obedient():
    """A local function is sent by value, so its workers need not import this file."""

    def obey(completions):
        namespace = {"os": os, "signal": signal, "sys": sys, "time": time}
        return [eval(completions[0], namespace)]

    return obey


@pytest.fixture(scope="module")
def isolated():
    return tl.Isolated(obedient(), timeout=60, workers=1)


def manage(fns, completions, weights=None):
    result = tl.SequenceRewardManager(fns, tl.GRPOConfig(reward_weights=weights))(
        completions, completions
    )
    metrics = {name: reducer(values) for name, (values, reducer) in result["log_metrics"].items()}
    return result["rewards"].tolist(), metrics


def test_a_hang_does_not_beat_a_penalty_and_is_counted(isolated):
    rewards, metrics = manage([with_timeout(isolated, 1)], ["-1", "-3", "time.sleep(600)"])
    assert rewards == [-1, -3, -3]
    assert (metrics["timed_out/obey"], metrics["crashed/obey"]) == (1, 0)
    assert isolated.timeout == 60


@pytest.mark.parametrize(("weight", "expected"), [(1, [1, 3, 0]), (-2, [-2, -6, -6])])
def test_a_crash_is_never_paid_whatever_the_sign_of_the_weight(isolated, weight, expected):
    rewards, metrics = manage([isolated], ["1", "3", "sys.exit(0)"], [weight])
    assert rewards == expected
    assert (metrics["timed_out/obey"], metrics["crashed/obey"]) == (0, 1)


def test_a_failure_that_is_left_unscored_is_still_counted():
    rewards, metrics = manage(
        [tl.Isolated(obedient(), 60, on_failure=None, workers=1)], ["os._exit(1)", "1"]
    )
    np.testing.assert_array_equal(rewards, [np.nan, 1])
    assert metrics["crashed/obey"] == metrics["unscored/obey"] == 1


def test_format_is_timed_out_and_quick_scorers_stay_in_the_process():
    limited = with_timeout(tl.scorer("format", pattern=r"(\w+\s?)+\."), 1)
    rewards, metrics = manage(
        [limited], ["The quick brown fox jumps over the lazy dog and then runs far away!"]
    )
    assert rewards == [0] and metrics["timed_out/matches_format"] == 1
    assert with_timeout(tl.scorer("exact_match"), 1) is tl.scorer("exact_match")
    assert with_timeout(tl.scorer("math"), 3).timeout == 3


def test_a_worker_that_died_while_idle_costs_no_completion_its_score(isolated):
    (pid,) = isolated(completions=["os.getpid()"])
    os.kill(pid, signal.SIGKILL)
    rewards, metrics = manage([isolated], ["7"])
    assert rewards == [7] and metrics["crashed/obey"] == 0


def test_an_alarm_that_one_completion_leaves_behind_does_not_fail_the_next(isolated):
    assert isolated(completions=["signal.setitimer(0, 0.2)[0]", "time.sleep(0.4) or 7"]) == [0, 7]


def test_a_completion_that_forks_does_not_shift_the_later_scores(isolated):
    assert isolated(completions=["os.fork() * 0 + 1", "2", "3"]) == [1, 2, 3]


def test_slow_imports_do_not_count_as_a_hang(isolated, tmp_path):
    for i in range(4):
        (tmp_path / f"slow{i}.py").write_text("import time\ntime.sleep(0.6)\n")
    importing = (
        f"sys.path.append({str(tmp_path)!r}) or len([__import__(f'slow{{i}}') for i in range(4)])"
    )
    assert isolated.with_timeout(2)(completions=[importing]) == [4]


def test_several_callers_can_share_one_function(isolated):
    calls = [
        background.in_thread(lambda i=i: isolated(completions=[f"{i}"] * 20)) for i in range(4)
    ]
    assert [call.result(60) for call in calls] == [[i] * 20 for i in range(4)]


def test_an_error_does_not_wait_for_a_hang_and_the_function_still_works_afterwards():
    isolated = tl.Isolated(obedient(), timeout=600, workers=2)
    with pytest.raises(tl.UserError, match="ZeroDivisionError"):
        background.in_thread(lambda: isolated(completions=["time.sleep(600)", "1 / 0"])).result(60)
    assert isolated(completions=["1", "2"]) == [1, 2]


def test_what_cannot_be_sent_to_a_worker_is_refused(isolated):
    lock = threading.Lock()
    with pytest.raises(tl.UserError, match="<lambda> can't be sent to a worker"):
        tl.Isolated(lambda completions: [lock.locked()])
    with pytest.raises(tl.UserError, match=r"columns \(completions\) can't be sent"):
        isolated(completions=[lock])


STUCK_RUN = """
import asyncio, fcntl, re, subprocess, sys, time
import tunix_like as tl
from tunix_like import background

def stuck(completions):
    held = open(completions[0], "w")
    fcntl.flock(held, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "600"], stdout=held)
    print("stuck", file=held, flush=True)
    re.fullmatch("(a+)+b", "a" * 100)

async def sleeps(completions):
    await asyncio.to_thread(time.sleep, 600)

manager = tl.SequenceRewardManager([sleeps, tl.Isolated(stuck, 600, workers=1)], tl.GRPOConfig())
background.in_thread(lambda: manager(["p"], [sys.argv[1]]))
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_a_stuck_worker_and_its_children_neither_outlive_the_run_nor_hold_up_its_exit(
    tmp_path, killed
):
    path = tmp_path / "lock"
    path.touch()
    with (
        subprocess.Popen([sys.executable, "-c", STUCK_RUN, path], stdin=subprocess.PIPE) as run,
        path.open() as file,
    ):
        try:
            while not path.read_text():
                assert run.poll() is None
                time.sleep(0.05)
            if killed:
                run.kill()
            run.stdin.close()
            assert run.wait(60) == (-signal.SIGKILL if killed else 0)
        finally:
            run.kill()
        # The lock is free once the worker and its child are both gone.
        background.in_thread(lambda: fcntl.flock(file, fcntl.LOCK_EX)).result(60)
