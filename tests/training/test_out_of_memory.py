"""A device that runs out of memory, injected where programs are launched."""

import jax
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tests.generate.test_sampler import generate, tokens
from tunix_like.devices import memory
from tunix_like.generate import programs
from tunix_like.models._stages import Tape
from tunix_like.training import passes

ROWS = [row | {"completion": "a short answer"} for row in tiny.prompts(24, longest=60)]


def limit(monkeypatch, module, name, is_too_large):
    """Makes a function fail as a full device does. Returns a list that grows with each failure."""
    failures, real = [], getattr(module, name)

    def limited(*args, **kwargs):
        if is_too_large(*args):
            failures.append(name)
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."
            )
        return real(*args, **kwargs)

    monkeypatch.setattr(module, name, limited)
    return failures


@pytest.fixture(autouse=True)
def nothing_said_yet():
    memory._say_once.cache_clear()


def said(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.name == "tunix_like" and "Columns" not in record.message
    ]


def trained(learner):
    losses = [step["loss"] for step in learner.train(ROWS)]
    return tiny.weights(learner.model) | {"losses": np.array(losses) + 1}


@pytest.mark.parametrize("options", [{}, {"micro_batch_tokens": 4096}], ids=str)
def test_an_update_is_repeated_in_smaller_micro_batches(monkeypatch, caplog, options):
    def run():
        config = tiny.training(max_steps=3, batch_size=12, learning_rate=1e-3, **options)
        return trained(tl.SFTLearner(*tiny.load(), training_config=config))

    expected = run()
    sizes = []
    limit(monkeypatch, passes, "forward", lambda model, micro, *_: sizes.append(len(micro.tokens)))
    failures = limit(monkeypatch, Tape, "backward", lambda *_: sizes[-1] > 256)
    tiny.assert_close(run(), expected, 1e-4)
    assert failures and len(said(caplog)) == 1 and "ran out of memory" in said(caplog)[0]


def test_grpo_ends_the_same_when_sampling_the_reference_and_the_update_all_run_out(
    monkeypatch, caplog
):
    def run():
        return trained(tiny.rl_learner(tiny.load(), max_steps=2, batch_size=6, learning_rate=1e-4))

    expected = run()
    sampling = limit(
        monkeypatch,
        programs,
        "decode",
        lambda model, prompts, own, slots, *_: len(slots.token) > 16,
    )
    scoring = limit(
        monkeypatch, passes, "forward", lambda model, micro, *_: len(micro.tokens) > 256
    )
    tiny.assert_close(run(), expected, 1e-4)
    assert sampling and scoring and len(said(caplog)) == len(set(said(caplog))) == 2


@pytest.mark.parametrize("mesh", [tiny.ONE_DEVICE, {"data": 2}], ids=str)
def test_sampling_keeps_what_had_ended_and_gives_the_same_completions(monkeypatch, mesh):
    loaded, calls = tiny.load(mesh=mesh), iter(range(1000))
    expected = tokens(generate(loaded, decode_batch_size=32))
    failures = limit(monkeypatch, programs, "decode", lambda *_: next(calls) == 3)
    assert tokens(generate(loaded, decode_batch_size=32)) == expected and failures


def test_a_device_that_is_always_full_ends_in_one_line_and_leaves_the_weights(loaded, monkeypatch):
    before = tiny.weights(loaded[0])
    failures = limit(monkeypatch, Tape, "backward", lambda *_: True)
    with pytest.raises(tl.UserError, match=r"ran out of memory .*--dry_run"):
        tl.SFTLearner(*loaded).step(ROWS)
    assert 1 < len(failures) < 12
    tiny.assert_close(tiny.weights(loaded[0]), before, 0)


def test_a_job_that_cannot_fit_says_what_needs_how_much(loaded, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda mesh: 1000)
    with pytest.raises(
        tl.UserError, match=r"GiB for optimizer state, .* for gradients, but has .* Use LoRA"
    ):
        tiny.rl_learner(loaded).train(tiny.prompts(1))
    with pytest.raises(tl.UserError, match=r"GiB for the weights.*quantised base"):
        tiny.load()
