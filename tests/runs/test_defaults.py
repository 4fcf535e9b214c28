"""What a run chooses where the user left it open, and what it says about that."""

import json

import numpy as np
import pytest

import tunix_like as tl
from tests import jobs, tiny
from tunix_like.runs import defaults
from tunix_like.runs.advice import loss_verdict

ROWS = [row | {"completion": "yes"} for row in tiny.prompts(16)]


def unset(**options):
    return tl.TrainingConfig(**{"progress": False} | options)


def chosen(row_count, earlier_job=None, follows_data=True, **options):
    return defaults.choose(unset(**options), row_count, follows_data, earlier_job)


def sft(output=None, **options):
    return tl.SFTLearner(*tiny.load(), None, unset(output_dir=output, **options))


@pytest.mark.parametrize(
    ("row_count", "batch_size", "num_epochs", "warmup_steps"),
    [(20, 8, 5, 1), (340, 8, 5, 11), (1_000, 8, 2, 12), (4_000, 16, 1, 12), (10**6, 32, 1, 100)],
)
def test_less_data_gets_smaller_batches_and_more_epochs(
    row_count, batch_size, num_epochs, warmup_steps
):
    expected = {
        "batch_size": batch_size,
        "num_epochs": num_epochs,
        "schedule": "linear",
        "warmup_steps": warmup_steps,
    }
    assert expected.items() <= chosen(row_count).items()


def test_what_is_given_stays_and_the_rest_follows_it():
    assert chosen(3_000, batch_size=64, schedule="cosine", warmup_ratio=0.5) == {
        "num_epochs": 4,
        "eval_every": 47,
        "warmup_steps": 94,
    }
    assert chosen(None, max_steps=200) == {"schedule": "linear", "warmup_steps": 10}
    assert chosen(340, follows_data=False) == {}
    assert chosen(340, follows_data=False, warmup_ratio=0.2) == {"warmup_steps": 3}


def test_a_job_from_before_these_choices_keeps_the_settings_that_it_had():
    assert chosen(340, earlier_job={"learner": "SFTLearner"}) == defaults.FIXED


def test_a_run_says_what_it_chose_and_does_that(tmp_path, capsys):
    learner = sft(tmp_path, progress=True, learning_rate=1e-2)
    history = learner.train(ROWS, ROWS[:1])
    assert [line["learning_rate"] * 1e3 for line in history] == pytest.approx(range(10, 0, -1))
    assert [line["step"] for line in history if "eval/loss" in line] == [2, 4, 6, 8, 10]
    said = capsys.readouterr().err
    assert "Training on 16 rows for 5 epochs, in batches of 8. The learning rate is 0.01" in said
    assert "⟦yes<|im_end|>⟧" in said and "token_accuracy" in said
    # Outside `train`, the rate does not stay at the end of the decay.
    assert learner.step(ROWS)["learning_rate"] == 1e-2


def test_a_rerun_keeps_its_choices_and_may_be_extended(tmp_path):
    rows = [row | {"completion": "yes"} for row in tiny.prompts(3_200, longest=8)]
    sft(tmp_path, max_steps=2).train(rows)
    sft(tmp_path, max_steps=4).train(rows + rows)  # So many rows would get batches of 32.
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["batch_size"], settings["learning_rate"]) == (16, 2e-5)
    rates = [line["learning_rate"] / 2e-5 for line in jobs.logged(tmp_path)]
    assert rates == pytest.approx([1, 1 / 2, 1, 1 / 2])
    with pytest.raises(tl.UserError, match="warmup_steps was 0 and is 3"):
        sft(tmp_path, max_steps=6, warmup_ratio=0.5).train(rows + rows)


def test_a_rerun_without_a_setting_keeps_the_value_that_was_given(tmp_path):
    assert len(sft(tmp_path, num_epochs=1).train(ROWS)) == 2
    assert sft(tmp_path).train(ROWS) == []


def test_other_rows_for_the_same_learner_get_a_decay_of_their_own():
    learner = sft(num_epochs=1, learning_rate=1e-3)
    learner.train(ROWS)
    other_rows = [row | {"completion": "no"} for row in ROWS]
    assert [line["learning_rate"] for line in learner.train(other_rows)] == [1e-3, 5e-4]


def test_token_accuracy_is_the_share_of_targets_that_greedy_decoding_gives():
    learner = sft(learning_rate=1e-2)
    for _ in range(3):
        learner.step(ROWS)
    rows = [row | {"completion": "yet"} for row in ROWS[:4]]
    hits = []
    for row in rows:
        (example,) = learner.examples.supervised(row)
        greedy = np.argmax(learner.model(example.ids[None])[0, :-1], -1)
        hits += list((greedy == example.ids[1:])[example.trained[1:]])
    assert 0 < np.mean(hits) < 1
    assert learner.evaluate(rows)["token_accuracy"] == pytest.approx(np.mean(hits))


def test_sft_scores_greedy_answers_against_what_it_would_train_on():
    config = unset(learning_rate=1e-2, max_steps=20)
    limits = tl.RolloutConfig(max_tokens_to_generate=6)
    learner = tl.SFTLearner(
        *tiny.load(), None, config, reward_fns="exact_match", rollout_config=limits
    )
    with pytest.raises(tl.UserError, match="held-out rows only"):
        learner.train(ROWS)
    held_out = [*ROWS[:3], ROWS[3] | {"completion": "no"}]
    assert learner.evaluate(held_out)["reward"] == 0
    assert learner.train(ROWS, held_out)[-1]["eval/reward"] == 0.75
    assert {sample["completion"] for sample in learner.samples} == {"yes"}


@pytest.mark.parametrize(
    ("losses", "held_out", "verdict"),
    [
        ([6, 5, 4, 3.9, 3, 2.9], {}, "still falling, from 3.95 in the middle third"),
        ([6, 5, 4, 2, 3, 2], {}, None),
        ([6, 5, 4, 3.9, 3, 2.9], {0: 3, 3: 1, 6: 1.2}, "rose, from 1 at step 3 to 1.2"),
        ([6, 5, 4, 3.9, 3, 2.9], {0: 3, 3: 1, 6: 0.99}, None),
        ([1] * 6, {0: 3, 3: 1, 6: 0.5}, "held-out loss was still falling"),
        ([1] * 6, {0: 5, 3: 0.09, 6: 0.08}, None),
        ([1], {0: 1, 1: 2}, "lower learning_rate"),
    ],
)
def test_the_end_of_a_run_says_whether_it_was_too_short_or_too_long(losses, held_out, verdict):
    found = loss_verdict(losses, held_out)
    assert found is None if verdict is None else verdict in found
