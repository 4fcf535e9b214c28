import json
import sys

import pytest

import tunix_like as tl
from tests import jobs, tiny
from tests.learners.test_supervised import PAIRS
from tunix_like.runs.advice import Advisor


class Recorder(tl.Callback):
    def __init__(self, stop_at=None, fail_at=None):
        self.events = []
        self.stop_at = stop_at
        self.fail_at = fail_at

    def on_step(self, learner, metrics):
        self.events.append(("step", metrics["step"]))
        assert learner.steps_done != self.fail_at
        return learner.steps_done == self.stop_at

    def on_evaluation(self, learner, metrics):
        self.events.append(("evaluation", learner.steps_done))

    def on_end(self, learner):
        self.events.append(("end", learner.steps_done))


def sft(output, kind=tl.SFTLearner, **options):
    defaults = {"output_dir": str(output), "batch_size": 3, "max_steps": 9, "learning_rate": 1e-2}
    config = tiny.training(**(defaults | options))
    return kind(*tiny.load(), training_config=config)


def test_a_callback_hears_each_event_and_a_run_that_it_ends_is_evaluated_and_exported(tmp_path):
    recorder = Recorder(stop_at=3)
    sft(tmp_path, eval_every=2).train(PAIRS, PAIRS, callbacks=[recorder])
    assert recorder.events == [
        *[("evaluation", 0), ("step", 1), ("step", 2), ("evaluation", 2)],
        *[("step", 3), ("evaluation", 3), ("end", 3)],
    ]
    assert (tmp_path / "model/config.json").exists() and (tmp_path / "checkpoints/3").exists()


def test_a_callback_that_fails_loses_no_step_and_leaves_a_report(tmp_path):
    with pytest.raises(AssertionError):
        sft(tmp_path).train(PAIRS, callbacks=[Recorder(fail_at=2)])
    assert "2 steps" in (tmp_path / "report.html").read_text()
    assert len(sft(tmp_path, max_steps=3).train(PAIRS)) == 1
    assert [line["step"] for line in jobs.logged(tmp_path)] == [1, 2, 3]


@pytest.mark.parametrize(("metric", "sign"), [("loss", 1), ("reward", -1)])
def test_the_best_model_is_kept_and_patience_ends_the_run_across_restarts(tmp_path, metric, sign):
    weights = {}

    class Scripted(tl.SFTLearner):
        def evaluate(self, rows):
            weights[self.steps_done] = tiny.weights(self.model)
            return {"loss": 0, metric: sign * [5, 6, 3, 3, float("nan"), 4, 1][self.steps_done]}

    def steps(most):
        learner = sft(tmp_path, Scripted, max_steps=most, eval_every=1, keep_best=True, patience=3)
        return [line["step"] for line in learner.train(PAIRS, PAIRS)]

    assert [steps(3), steps(9), steps(9)] == [[1, 2, 3], [4, 5], []]
    tiny.assert_close(tiny.weights(tiny.load(tmp_path / "best")[0]), weights[2], 0)


def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(tmp_path):
    class Failing(tl.SFTLearner):
        def evaluate(self, rows):
            assert self.steps_done < 2
            return super().evaluate(rows)

    Failing.__name__ = "SFTLearner"
    with pytest.raises(AssertionError):
        sft(tmp_path, Failing, max_steps=2).train(PAIRS, PAIRS)
    assert sft(tmp_path, max_steps=2).train(PAIRS, PAIRS) == []
    assert [json.loads(line)["step"] for line in (tmp_path / "eval.jsonl").open()] == [0, 2]


def test_settings_that_cannot_work_are_refused(tmp_path, monkeypatch):
    with pytest.raises(tl.UserError, match="Give eval_rows"):
        sft(tmp_path, keep_best=True).train(PAIRS)
    with pytest.raises(
        tl.UserError, match=r"best_metric is 'bleu', but an evaluation gives: .*loss"
    ):
        sft(tmp_path, keep_best=True, best_metric="bleu").train(PAIRS, PAIRS)
    with pytest.raises(tl.UserError, match=r"\+tokens for higher"):
        sft(tmp_path, keep_best=True, best_metric="tokens").train(PAIRS, PAIRS)
    with pytest.raises(tl.UserError, match="instances of Callback"):
        sft(tmp_path).train(PAIRS, callbacks=Recorder)
    with pytest.raises(tl.UserError, match="must be a SFTConfig, not a DPOConfig"):
        tl.SFTLearner(*tiny.load(), tl.DPOConfig())
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(tl.UserError, match="pip install wandb"):
        sft(tmp_path, wandb_project="trial").train(PAIRS)


@pytest.mark.parametrize(
    ("metric", "fine", "bad", "words"),
    [
        ("equal_reward_share", 0.6, 1.0, "100% of the groups have equal rewards"),
        ("truncated_share", 0.3, 0.9, "90% of the completions are cut off"),
        ("kl", 0.2, 7.0, "KL from the reference has reached 7"),
        ("sampler_gap", 0.02, 0.5, "0.5 a token away from the trainer's"),
    ],
)
def test_advice_comes_once_and_not_for_a_single_bad_step(metric, fine, bad, words):
    said = []
    advisor = Advisor(said.append)
    for value in [fine, bad] + [fine] * 30:
        advisor.on_step(None, {metric: value})
    assert said == []
    for _ in range(50):
        advisor.on_step(None, {metric: bad})
    assert len(said) == 1 and words in said[0]


def test_a_run_with_a_constant_reward_is_told_so(loaded, capsys):
    learner = tiny.rl_learner(
        loaded,
        rewards=lambda completions: [1] * len(completions),
        max_steps=5,
        batch_size=4,
        progress=True,
    )
    learner.train(tiny.prompts(4))
    assert capsys.readouterr().err.count("Advice: 100% of the groups have equal rewards") == 1


def test_a_steps_logged_samples_hold_its_best_and_its_worst(loaded):
    learner = tiny.rl_learner(loaded, rewards=lambda completions: [0] * 30 + [5, -5])
    learner.step(tiny.prompts(4))
    assert [sample["reward"] for sample in learner.samples] == [0] * 14 + [5, -5]
