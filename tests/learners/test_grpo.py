import json

import jax
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny


def by_position(completions, **_):
    return list(range(len(completions)))


def gradient(loaded, rows=None, **options):
    learner = tiny.rl_learner(loaded, optimizer=tiny.RECORDER, **options)
    metrics = learner.step(rows or tiny.prompts(3))
    return tiny.recorded_gradient(learner), metrics


@pytest.mark.smoke
def test_reward_rises_and_the_model_holds_the_trained_weights(loaded):
    history = tiny.rl_learner(loaded, learning_rate=1e-2, batch_size=4, max_steps=20).train(
        tiny.prompts(16)
    )
    assert history[0]["reward"] < 0.2 and history[-1]["reward"] > 0.6
    assert history[0]["kl"] == pytest.approx(0, abs=1e-9) and history[-1]["kl"] > 0.1
    completions = tl.Sampler(*loaded).generate(
        ["1+1"] * 16, tl.RolloutConfig(max_tokens_to_generate=8)
    )
    assert np.mean(tiny.share_of_letters([completion.text for completion in completions])) > 0.6


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_sampler_policy_and_reference_agree(loaded, temperature):
    metrics = tiny.rl_learner(loaded, rollout={"temperature": temperature, "top_p": 0.9}).step(
        tiny.prompts(3)
    )
    assert metrics["sampler_gap"] < 1e-5 and metrics["kl"] < 1e-9
    assert all(type(value) is float for value in metrics.values())


def test_in_bfloat16_the_reference_starts_equal_to_the_policy():
    metrics = tiny.rl_learner(tiny.load(compute_dtype="bfloat16")).step(tiny.prompts(3))
    assert metrics["sampler_gap"] < 0.02 and metrics["kl"] < 1e-4


@pytest.mark.parametrize(
    ("mesh", "options"), [(tiny.ONE_DEVICE, {"micro_batch_tokens": 1}), ({"fsdp": 4, "tp": 2}, {})]
)
def test_a_whole_step_does_not_depend_on_micro_batches_or_devices(loaded, mesh, options):
    tiny.assert_close(gradient(tiny.load(mesh=mesh), **options)[0], gradient(loaded)[0])


def test_leaving_out_groups_without_advantage_changes_nothing(loaded):
    class Unskipping(tl.GRPOLearner):
        def compute_loss(self, *args):
            return super().compute_loss(*args)

    def first_group_only(completions, **_):
        return [i if i < 8 else 1 for i in range(len(completions))]

    options = {
        "config": tl.GRPOConfig(beta=0, loss_agg_mode="token-mean"),
        "rewards": first_group_only,
    }
    (skipped, metrics), (full, all_metrics) = (
        gradient(loaded, **options),
        gradient(loaded, kind=Unskipping, **options),
    )
    tiny.assert_close(skipped, full)
    assert (
        metrics["loss"] == pytest.approx(all_metrics["loss"], abs=1e-6)
        and metrics["entropy"] != all_metrics["entropy"]
    )


def test_no_reference_is_built_at_beta_zero(loaded):
    learner = tiny.rl_learner(loaded, config=tl.GRPOConfig(beta=0))
    assert learner.reference is None and "kl" not in learner.step(tiny.prompts(2))


def test_another_reference_is_used_and_the_live_model_is_refused(loaded):
    other = tiny.load(tiny.folder(seed=1))[0]
    assert tiny.rl_learner(loaded, cluster={"reference": other}).step(tiny.prompts(2))["kl"] > 0.1
    with pytest.raises(tl.UserError, match="very model being trained"):
        tl.RLCluster(*loaded, reference=loaded[0])


def test_several_updates_clip_against_the_policy_before_them():
    shares = [
        tiny.rl_learner(
            tiny.load(), config=tl.GRPOConfig(num_iterations=count), learning_rate=1e-2
        ).step(tiny.prompts(3))["clip_share"]
        for count in (1, 3)
    ]
    assert shares[0] == 0 and shares[1] > 0.1


def test_the_importance_weight_corrects_for_the_sampler(loaded):
    def loss(cap):
        engine = tiny.Scripted(([50], "stop"), ([60], "stop"))
        config = tl.GRPOConfig(num_generations=2, beta=0, importance_cap=cap)
        return gradient(
            loaded,
            [{"prompt": "a"}],
            config=config,
            rewards=by_position,
            cluster={"rollout_engine": engine},
        )[1]["loss"]

    prompt = loaded[1].encode("a")
    weights = np.exp(np.concatenate(tl.log_probs(loaded[0], [[*prompt, 50], [*prompt, 60]])) + 5)
    advantages = np.array([-0.5, 0.5]) / (np.sqrt(0.5) + 1e-4)
    assert loss(0) == pytest.approx(0, abs=1e-6)
    for cap in (100, weights.mean()):
        assert loss(cap) == pytest.approx(-(np.minimum(weights, cap) * advantages).mean(), abs=1e-5)


def test_masked_truncated_completions_leave_the_divisor(loaded):
    def run(*samples, mask_truncated=True):
        config = tl.GRPOConfig(
            num_generations=2,
            beta=0,
            importance_cap=0,
            mask_truncated=mask_truncated,
            loss_agg_mode="token-mean",
        )
        return gradient(
            loaded,
            [{"prompt": "a"}],
            config=config,
            rewards=by_position,
            cluster={"rollout_engine": tiny.Scripted(*samples)},
        )

    finished, truncated, advantage = (
        ([50, 51, 52, tiny.END], "stop"),
        ([60] * 12, "length"),
        0.5 / (np.sqrt(0.5) + 1e-4),
    )
    assert run(finished, truncated)[1]["loss"] == pytest.approx(4 * advantage / 4)
    assert run(finished, truncated, mask_truncated=False)[1]["loss"] == pytest.approx(
        (4 - 12) * advantage / 16
    )
    grads, metrics = run(truncated, truncated)
    assert metrics["loss"] == 0 and not any(value.any() for value in grads.values())


def test_the_sampled_ids_are_trained_on_even_if_their_text_encodes_otherwise(loaded):
    seen = []

    class Watching(tl.GRPOLearner):
        def compute_advantages(self, batch):
            seen.append(batch)
            return super().compute_advantages(batch)

    half_a_character = loaded[1].encode("é")[:1]
    engine = tiny.Scripted((half_a_character, "length"), ([50, tiny.END], "stop"))
    config, rewards = tl.GRPOConfig(num_generations=2), lambda completions: [0.7, None]
    metrics = tiny.rl_learner(
        loaded, Watching, config, rewards, cluster={"rollout_engine": engine}
    ).step([{"prompt": "a"}])
    assert seen[0].token_ids[seen[0].response_mask].tolist() == [*half_a_character, 50, tiny.END]
    assert (metrics["reward"], metrics["unscored"], metrics["truncated_share"]) == (0.7, 1, 0.5)


def test_rewards_get_each_completion_with_its_own_prompt_and_columns(loaded):
    seen = {}

    def reward(prompts, completions, answer, **rest):
        seen.update(prompts=prompts, answer=answer, count=len(completions), rest=set(rest))
        return [0] * 4

    chat = [{"role": "user", "content": "b"}]
    rows = [{"prompt": "a", "answer": 1, "note": "x"}, {"prompt": chat, "answer": 2}]
    tiny.rl_learner(loaded, config=tl.GRPOConfig(num_generations=2), rewards=reward).step(rows)
    assert seen == {
        "prompts": ["a", "a", chat, chat],
        "answer": [1, 1, 2, 2],
        "count": 4,
        "rest": {"prompt", "note", "completion_ids", "finish_reason", "prefill"},
    }


def test_a_seed_repeats_the_run_and_steps_differ():
    def run(seed):
        learner = tiny.rl_learner(tiny.load(), seed=seed, learning_rate=0.0)
        return [learner.step([{"prompt": "a"}]) and learner.samples for _ in range(2)]

    first = run(0)
    assert first == run(0) != run(1) and first[0] != first[1]


def test_evaluation_counts_each_row_once(loaded, monkeypatch):
    monkeypatch.setattr(tl.GRPOLearner, "_eval_batch_size", 3)
    learner = tiny.rl_learner(loaded, rewards=lambda completions, value: value)
    assert learner.evaluate([{"prompt": "a", "value": 2**i} for i in range(7)])[
        "reward"
    ] == pytest.approx(127 / 7)


def test_compilation_stops_on_prompts_of_varied_length(loaded, monkeypatch):
    rollout = {"max_tokens_to_generate": 48, "stop_token_ids": list(range(10, 20))}
    learner, counts = tiny.rl_learner(loaded, rollout=rollout), []
    shapes = set()
    gradients = learner.trainer.gradients

    def recording(model, plan, *rest):
        for micro_batch in plan.micro_batches:
            shapes.add(tuple(x.shape for x in jax.tree.leaves(micro_batch.layout)))
        return gradients(model, plan, *rest)

    monkeypatch.setattr(learner.trainer, "gradients", recording)
    for step in range(50):
        with tiny.Compilations() as compiled:
            learner.step(tiny.prompts(8, seed=step, longest=200))
        counts.append(compiled.count)
    assert len(shapes) <= 8
    assert sum(map(bool, counts[25:])) <= 2


def test_a_run_writes_its_folder_and_does_not_overwrite_another(loaded, tmp_path):
    options = {"output_dir": str(tmp_path), "batch_size": 2, "num_epochs": 2, "eval_every": 2}
    tiny.rl_learner(loaded, **options).train(tiny.prompts(3), tiny.prompts(2, seed=1))
    lines = {
        name: [json.loads(line) for line in (tmp_path / f"{name}.jsonl").open()]
        for name in ("metrics", "eval", "samples")
    }
    assert [line["step"] for line in lines["metrics"]] == [1, 2, 3]
    assert [line["step"] for line in lines["eval"]] == [0, 2, 3]
    assert lines["metrics"][-1].keys() >= {
        *(
            "loss",
            "reward",
            "rewards/share_of_letters",
            "kl",
            "entropy",
            "clip_share",
            "completion_length",
            "eval/reward",
        ),
        *(
            "truncated_share",
            "grad_norm",
            "sampler_gap",
            "tokens_per_second",
            "seconds/rollout",
            "seconds/update",
        ),
    }
    assert lines["samples"][-1].keys() >= {"step", "prompt", "completion", "reward"}
    assert b"sampler_gap" in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    tiny.assert_close(tiny.weights(tiny.load(tmp_path / "model")[0]), tiny.weights(loaded[0]), 0)
    with pytest.raises(tl.UserError, match="holds another job"):
        tiny.rl_learner(loaded, **options).train(tiny.prompts(3), tiny.prompts(2, seed=1))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows"),
        ("file.jsonl", {}, "data.read"),
        (["a"], {}, "Row 1 must be a dict"),
        (
            [{"prompt": "a"}, {"query": "a"}],
            {},
            'Row 2: There is no \'prompt\'.*{"prompt": "query"}',
        ),
        (
            [{"prompt": "a"}] * 99 + [{"prompt": "abcdef"}],
            {"rollout": {"max_prompt_length": 5}},
            "Row 100: The prompt has 6",
        ),
        ([{"prompt": "a"}], {"rewards": "exact_match"}, "exact_match needs a column 'answer'"),
    ],
)
def test_bad_rows_are_refused_before_the_model_runs(loaded, rows, options, message):
    learner = tiny.rl_learner(loaded, **options)
    with tiny.Compilations() as compiled, pytest.raises(tl.UserError, match=message):
        learner.train(rows)
    assert compiled.count == 0 and learner.steps_done == 0


def test_settings_that_cannot_learn_are_refused(loaded):
    with pytest.raises(tl.UserError, match="at least 2"):
        tl.GRPOConfig(num_generations=1)
    with pytest.raises(tl.UserError, match="temperature above 0"):
        tiny.rl_learner(loaded, rollout={"temperature": 0})
    with pytest.raises(tl.UserError, match=r"Unknown policy loss 'mine'. Known: .*clipped"):
        tiny.rl_learner(loaded, config=tl.GRPOConfig(policy_loss_fn="mine"))
    with pytest.raises(tl.UserError, match="learning_rate would have no effect"):
        tl.TrainingConfig(optimizer=tiny.RECORDER, learning_rate=1.0)
