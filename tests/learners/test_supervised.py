import json

import numpy as np
import pytest
import scipy.special

import tunix_like as tl
from tests import tiny
from tunix_like.training import scoring

ANSWERS = [row | {"completion": "yes" * (1 + i % 3)} for i, row in enumerate(tiny.prompts(7))]
PAIRS = [
    row | {"chosen": "yes" * (1 + i % 3), "rejected": "no!"}
    for i, row in enumerate(tiny.prompts(8))
]


def answer_log_probs(loaded, row, name):
    model, tokenizer = loaded
    answer = [*tokenizer.encode(row[name]), tiny.END]
    return tl.log_probs(model, [tokenizer.encode(row["prompt"]) + answer])[0][-len(answer) :]


def teacher():
    return tiny.load(tiny.folder(seed=1, vocab_size=288, num_hidden_layers=1))[0]


LEARNERS = {
    "sft": lambda loaded, config: tl.SFTLearner(*loaded, training_config=config),
    "dpo": lambda loaded, config: tl.DPOLearner(*loaded, tl.DPOConfig(label_smoothing=0.1), config),
    "ipo": lambda loaded, config: tl.DPOLearner(*loaded, tl.IPOConfig(), config),
    "orpo": lambda loaded, config: tl.DPOLearner(*loaded, tl.ORPOConfig(), config),
    "simpo": lambda loaded, config: tl.DPOLearner(*loaded, tl.SimPOConfig(), config),
    "kto": lambda loaded, config: tl.KTOLearner(*loaded, training_config=config),
    "reward": lambda loaded, config: tl.RewardLearner(*loaded, training_config=config),
    "distill": lambda loaded, config: tl.DistillLearner(
        *loaded,
        tl.DistillConfig(divergence="jsd", alpha=0.5),
        config,
        teacher=tiny.load(tiny.folder(seed=1), mesh=loaded[0].mesh)[0],
    ),
}


@pytest.mark.parametrize("lora", [None, tl.LoRAConfig(rank=4)], ids=["full", "lora"])
@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_lowers_its_held_out_loss(name, lora):
    learner = LEARNERS[name](
        tiny.load(lora=lora), tiny.training(learning_rate=1e-2, max_steps=12, batch_size=4)
    )
    before = learner.evaluate(PAIRS[4:])
    after = learner.train(PAIRS[:4], PAIRS[4:])[-1]
    assert after["eval/loss"] < 0.9 * before["loss"] and after.get("eval/accuracy", 1) > 0.7


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_gives_the_same_losses_however_the_batch_is_cut(name):
    def losses(**options):
        learner = LEARNERS[name](tiny.load(), tiny.training(learning_rate=1e-3, **options))
        return [learner.step(PAIRS[:4])["loss"] for _ in range(3)]

    np.testing.assert_allclose(losses(micro_batch_tokens=1), losses(), rtol=1e-4)


def test_evaluation_weighs_every_token_once_when_the_last_batch_is_short(loaded):
    expected = -np.concatenate(
        [answer_log_probs(loaded, row, "completion") for row in ANSWERS]
    ).mean()
    assert tl.SFTLearner(*loaded, training_config=tiny.training(batch_size=3)).evaluate(ANSWERS)[
        "loss"
    ] == pytest.approx(expected)


def test_an_epoch_uses_each_row_once_and_long_rows_are_counted(loaded, tmp_path):
    long = {"prompt": "q" * 100, "completion": "a" * 5}
    config = tiny.training(batch_size=3, output_dir=str(tmp_path))
    history = tl.SFTLearner(*loaded, tl.SFTConfig(max_length=64), config).train([*ANSWERS, long])
    assert sum(metrics["tokens"] for metrics in history) == sum(
        len(r["prompt"] + r["completion"]) + 1 for r in ANSWERS
    )
    assert sum(metrics["dropped_rows"] for metrics in history) == 1
    assert json.loads((tmp_path / "dropped.jsonl").read_text())["reason"].startswith(
        "Row 8: It has 106 tokens"
    )
    for method in ("train", "step", "evaluate"):
        with pytest.raises(tl.UserError, match="No row is left"):
            getattr(tl.SFTLearner(*loaded, tl.SFTConfig(max_length=64), tiny.training()), method)(
                [long]
            )


def test_dpo_starts_at_ln_2_and_scores_each_reference_row_once(loaded, monkeypatch):
    scored, real = [], scoring.score
    monkeypatch.setattr(
        scoring,
        "score",
        lambda model, planner, rows, readout: (
            scored.append(len(rows.context_lengths)) or real(model, planner, rows, readout)
        ),
    )
    history = tl.DPOLearner(
        *loaded, training_config=tiny.training(batch_size=4, num_epochs=3)
    ).train(PAIRS)
    assert history[0]["loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert sum(scored) == 2 * len(PAIRS)


def test_dpo_against_another_reference_by_hand(loaded):
    other = tiny.load(tiny.folder(seed=1))
    chosen, rejected = (
        answer_log_probs(loaded, PAIRS[0], n).sum() - answer_log_probs(other, PAIRS[0], n).sum()
        for n in ("chosen", "rejected")
    )
    got = tl.DPOLearner(*loaded, tl.DPOConfig(beta=0.3), reference=other[0]).evaluate(PAIRS[:1])[
        "loss"
    ]
    assert got == pytest.approx(-scipy.special.log_expit(0.3 * (chosen - rejected)), abs=1e-5)


@pytest.mark.parametrize("config", [tl.ORPOConfig(), tl.SimPOConfig()])
def test_reference_free_methods_build_no_reference(loaded, config):
    assert tl.DPOLearner(*loaded, config).reference is None


def test_kto_estimates_its_kl_from_answers_after_other_prompts(loaded):
    rows = [
        {"prompt": "ab", "completion": "c", "label": True},
        {"prompt": "def", "completion": "gh", "label": "False"},
    ]
    other = tiny.load(tiny.folder(seed=1))
    swapped = [rows[0] | {"completion": "gh"}, rows[1] | {"completion": "c"}]
    ratio = np.mean(
        [
            (
                answer_log_probs(loaded, r, "completion") - answer_log_probs(other, r, "completion")
            ).sum()
            for r in swapped
        ]
    )
    policy, reference = (loaded, other) if ratio > 0 else (other, loaded)
    assert tl.KTOLearner(*policy, reference=reference[0]).evaluate(rows)[
        "reference_point"
    ] == pytest.approx(abs(ratio), abs=1e-5)


def test_an_exported_reward_model_gives_rl_its_rewards(loaded, tmp_path):
    tl.RewardLearner(
        *loaded, training_config=tiny.training(learning_rate=1e-2, max_steps=5, batch_size=4)
    ).train(PAIRS)
    judge = tiny.load(tl.export(*loaded, tmp_path))[0]
    good, bad = tl.RewardModel(judge)(["1+1", "1+1"], ["yes", "no!"])
    assert good > bad
    learner = tiny.rl_learner(tiny.load(), rewards=[], cluster={"reward": judge})
    learner.step([{"prompt": "1+1"}])
    sample = learner.samples[0]
    assert sample["reward"] == pytest.approx(
        tl.RewardModel(*loaded)(["1+1"], [sample["completion"]])[0], abs=1e-4
    )
    with pytest.raises(tl.UserError, match="scalar head"):
        tl.Sampler(judge, loaded[1]).generate(["a"])


def test_the_divergence_from_a_teacher_by_hand(loaded):
    other, prompt = tiny.load(tiny.folder(seed=1))[0], loaded[1].encode("ab")
    log_q, log_p = (
        np.array(
            [x[-1] for x in tl.log_probs(model, [[*prompt, i] for i in range(272)], temperature=2)]
        )
        for model in (loaded[0], other)
    )
    learner = tl.DistillLearner(*loaded, tl.DistillConfig(distill_temperature=2), teacher=other)
    assert learner.evaluate([{"prompt": "ab", "completion": "<|im_end|>"}])[
        "loss"
    ] == pytest.approx(4 * (np.exp(log_p) * (log_p - log_q)).sum(), rel=1e-4)


def test_distillation_on_the_students_own_samples_needs_only_prompts(loaded):
    config, training = (
        tl.DistillConfig(divergence="reverse_kl", on_policy_share=1),
        tiny.training(learning_rate=1e-2, max_steps=10, batch_size=8),
    )
    learner = tl.DistillLearner(
        *loaded, config, training, tl.RolloutConfig(max_tokens_to_generate=8), teacher=teacher()
    )
    history = learner.train(tiny.prompts(8))
    assert history[-1]["divergence"] < 0.8 * history[0]["divergence"]


def test_a_teacher_with_another_vocabulary_is_refused(loaded):
    loaded[1].add_tokens(["new"])
    with pytest.raises(tl.UserError, match="vocabulary differs"):
        tl.DistillLearner(*loaded, teacher=teacher())
