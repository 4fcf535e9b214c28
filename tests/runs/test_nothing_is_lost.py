"""Signals at any moment, damaged checkpoints, full disks and code that hangs."""

import contextlib
import inspect
import itertools
import json
import os
import random
import shutil
import signal
import struct
import sys
import threading
import time

import numpy as np
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

import tunix_like as tl
from tests import jobs, tiny
from tests.runs.test_reruns import ROWS, sft
from tests.runs.test_resume import contents, saved_steps
from tunix_like import background, interrupts
from tunix_like.devices import sharding
from tunix_like.runs import checkpoint
from tunix_like.runs.run_log import RunLog
from tunix_like.training import optimizer

PACKAGE = os.path.dirname(tl.__file__)  # noqa: PTH120


class SignalAtCall:
    """Sends Ctrl-C as the main thread enters its n-th function of the package.

    Python too looks for signals on entering a function.
    """

    def __init__(self, call=0):
        self.call, self.count = call, 0

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, argument):
        # A generator is also entered when it is freed, and Python drops what is raised there.
        if (
            frame.f_code.co_filename.startswith(PACKAGE)
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
        ):
            self.count += 1
            if self.count == self.call:
                signal.raise_signal(signal.SIGINT)


def assert_exports(learner, folder):
    exported = tl.export(learner.model, learner.tokenizer, folder)
    weights = tiny.weights(learner.model)
    assert all(np.isfinite(value).all() for value in weights.values())
    tiny.assert_close(tiny.weights(tiny.load(exported)[0]), weights, 0)


@pytest.mark.parametrize("call", ["step", "train", "train in a folder", "RL step"])
def test_a_signal_at_a_random_moment_leaves_a_model_that_exports_and_trains_on(tmp_path, call):
    """SIGNAL_TRIALS=30 makes the test thorough."""

    def make(name):
        folder = tmp_path / name if "folder" in call else None
        if call == "RL step":
            learner = tiny.rl_learner(tiny.load(), config=tl.GRPOConfig(num_generations=2))
        else:
            learner = tl.SFTLearner(
                *tiny.load(), None, tiny.training(output_dir=folder, batch_size=4, max_steps=2)
            )
        return learner, lambda: learner.step(ROWS[:4]) if "step" in call else learner.train(ROWS)

    make("compiles")[1]()
    work = make("counts")[1]
    with SignalAtCall() as whole:
        work()
    rng = random.Random(0)
    for trial in range(int(os.environ.get("SIGNAL_TRIALS", 8))):
        learner, work = make(f"run{trial}")
        with (
            pytest.raises(KeyboardInterrupt),
            SignalAtCall(rng.randint(1, int(0.95 * whole.count))),
        ):
            work()
        assert_exports(learner, tmp_path / f"export{trial}")
        assert learner.step(ROWS[:4])["skipped_steps"] == 0
        if "folder" in call:
            make(f"run{trial}")[1]()
            assert jobs.outcome(tmp_path / f"run{trial}") == jobs.outcome(tmp_path / "counts")


@pytest.mark.parametrize("with_folder", [False, True])
def test_two_ctrl_cs_inside_the_optimizers_update_wait_for_its_end(
    loaded, tmp_path, monkeypatch, with_folder
):
    def interrupted(*arguments):
        result = update(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    update = optimizer._update
    monkeypatch.setattr(optimizer, "_update", interrupted)
    learner = tl.SFTLearner(
        *loaded, None, tiny.training(output_dir=tmp_path / "run" if with_folder else None)
    )
    with pytest.raises(KeyboardInterrupt):
        learner.train(ROWS)
    assert_exports(learner, tmp_path / "export")


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_reward_that_hangs_does_not_make_the_run_deaf(loaded, tmp_path, monkeypatch, staleness):
    def reward(completions):
        if next(calls) == 2:
            threading.Timer(
                0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGTERM]
            ).start()
            hung.append(threading.current_thread())
            release.wait()
        return tiny.share_of_letters(completions)

    monkeypatch.setattr(background, "SECONDS_TO_STOP", 0.1)
    calls, release, hung = itertools.count(), threading.Event(), []
    config = tl.GRPOConfig(num_generations=2, max_staleness=staleness)
    learner = tiny.rl_learner(
        loaded, config=config, rewards=reward, output_dir=tmp_path, batch_size=4, max_steps=5
    )
    try:
        with pytest.raises(SystemExit, match="143"):
            learner.train(ROWS)
        assert saved_steps(tmp_path) == [learner.steps_done]
        assert hung[0].daemon or not staleness
        assert learner.train(ROWS)[-1]["step"] == 5
    finally:
        release.set()


@pytest.mark.parametrize("retries", [False, True])
def test_a_bare_except_that_catches_the_signal_neither_spoils_a_step_nor_stops_the_save(
    loaded, tmp_path, monkeypatch, retries
):
    def reward(completions):
        if learner.steps_done == 1:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                while retries and not saved_steps(tmp_path):
                    with contextlib.suppress(BaseException):
                        time.sleep(0.01)
        return tiny.share_of_letters(completions)

    monkeypatch.setattr(interrupts, "SECONDS_TO_LEAVE", 0.05 if retries else 60)
    options = {"output_dir": tmp_path, "batch_size": 4, "max_steps": 3}
    learner = tiny.rl_learner(
        loaded, config=tl.GRPOConfig(num_generations=2), rewards=reward, **options
    )
    with pytest.raises(KeyboardInterrupt):
        learner.train(ROWS)
    assert saved_steps(tmp_path) == [1] == [line["step"] for line in jobs.logged(tmp_path)]


def test_a_reservation_that_ctrl_c_left_open_does_not_block_the_next_step(loaded):
    never_ended = sharding.reserved(loaded[0].mesh)
    never_ended.__enter__()
    learner = tiny.rl_learner(
        loaded, config=tl.GRPOConfig(num_generations=2)
    )  # its reference scores on a thread
    assert "kl" in learner.step(ROWS[:2])


def test_a_callback_that_exits_has_the_run_saved(tmp_path):
    class Leaves(tl.Callback):
        def on_step(self, learner, metrics):
            sys.exit(3)

    with pytest.raises(SystemExit, match="3"):
        sft(tmp_path, callbacks=[Leaves()])
    assert saved_steps(tmp_path) == [1]


@pytest.fixture(scope="module")
def saved_twice_once(tmp_path_factory):
    sft(output := tmp_path_factory.mktemp("saved"), checkpoint_every=1)
    return output


@pytest.fixture
def saved_twice(saved_twice_once, tmp_path):
    return shutil.copytree(saved_twice_once, tmp_path / "run")


def test_a_flipped_bit_a_cut_or_a_loss_in_any_file_of_a_checkpoint_is_caught(saved_twice):
    folder, rng = epath.Path(saved_twice / "checkpoints"), random.Random(0)
    files = contents(saved_twice / "checkpoints/2")
    assert len(files) > 10 and checkpoint.find_latest(folder)[0].step == 2
    for file, whole in files.items():
        for place in rng.sample(range(len(whole)), 10):
            file.write_bytes(
                whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
            )
            assert checkpoint.find_latest(folder)[0].step == 1, (file, place)
        file.write_bytes(whole[:-1])
        assert checkpoint.find_latest(folder)[0].step == 1, file
        file.unlink()
        assert checkpoint.find_latest(folder)[0].step == (
            2 if file.name == "checksums.json" else 1
        ), file
        file.write_bytes(whole)


def zero_half(folder):
    for file, whole in contents(folder).items():
        if len(whole) > 50_000:
            file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_gives_the_same_model(
    saved_twice, caplog
):
    expected = jobs.outcome(saved_twice)
    zero_half(saved_twice / "checkpoints/2")
    assert len(sft(saved_twice)) == 1
    assert (
        "Checkpoint 2 is damaged" in caplog.text
        and (saved_twice / "checkpoints/damaged/2").is_dir()
    )
    assert jobs.outcome(saved_twice) == expected
    assert sft(saved_twice) == []


def test_without_a_whole_checkpoint_the_export_is_kept_and_the_message_is_short(saved_twice):
    zero_half(saved_twice / "checkpoints")
    before = contents(saved_twice)
    with pytest.raises(tl.UserError, match=r"No checkpoint in .* is whole") as raised:
        sft(saved_twice)
    assert contents(saved_twice) == before and len(str(raised.value)) < 300


def test_a_cut_checkpoint_without_checksums_gets_a_short_message_whose_remedy_works(saved_twice):
    latest = saved_twice / "checkpoints/2"
    (latest / "checksums.json").unlink()
    for file, whole in contents(latest).items():
        file.write_bytes(whole[:1000] if len(whole) > 50_000 else whole)
    with pytest.raises(tl.UserError, match="Move it away") as raised:
        sft(saved_twice)
    assert len(str(raised.value)) < 600
    latest.rename(saved_twice / "away")
    assert len(sft(saved_twice)) == 1


def test_logs_on_a_full_disk_end_the_run_in_one_line_after_a_save(tmp_path):
    class FillsTheDisk(tl.Callback):
        def on_step(self, learner, metrics):
            (tmp_path / "metrics.jsonl").symlink_to("/dev/full")

    with pytest.raises(
        tl.UserError, match=r"^The logs in .* can't be written: No space left on device\. [^\n]*$"
    ):
        sft(tmp_path, callbacks=[FillsTheDisk()])
    assert saved_steps(tmp_path) == [1]


def test_events_on_a_full_disk_raise_and_do_not_wait(tmp_path):
    log = RunLog(tmp_path, 0, {})
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        os.dup2(full.fileno(), log._events._py_recordio_writer._writer.fileno())
    with pytest.raises(tl.UserError, match="No space left"):
        for step in range(1000):
            log.metrics(step, {"loss": 1.0})
    log.close()


def test_the_logs_hold_lone_surrogates_and_tensorboard_can_read_the_events(tmp_path):
    log = RunLog(tmp_path, 0, {})
    log.append("samples.jsonl", 1, [{"text": "a\ud800b"}])
    log.metrics(1, {"loss": 0.5, "eval/reward": 2.0})
    log.close()
    assert json.loads((tmp_path / "samples.jsonl").read_bytes())["text"] == "a\ud800b"

    (file,) = (tmp_path / "tensorboard").glob("events.out.tfevents.*")
    records, events = file.read_bytes(), []
    while records:  # a length, its checksum, an event, and its checksum
        (size,) = struct.unpack("<Q", records[:8])
        events.append(Event.FromString(records[12 : 12 + size]))
        records = records[16 + size :]
    assert events[-1].step == 1
    assert {value.tag: value.simple_value for value in events[-1].summary.value} == {
        "loss": 0.5,
        "eval/reward": 2.0,
    }
