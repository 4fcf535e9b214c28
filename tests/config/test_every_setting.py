"""Each field of each config, given another value, changes what a run does or is refused."""

import contextlib
import dataclasses
import functools
import io
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pytest

import tunix_like as tl
from tests import tiny
from tunix_like import registry
from tunix_like.batching import budget
from tunix_like.cli.commands import COMMANDS
from tunix_like.config.supervised import SupervisedConfig
from tunix_like.generate import capacity

TEMPLATE = tiny.TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ mark }}").replace(
    "assistant\n", "assistant{{ mark }}\n"
)
ROWS = [
    {"prompt": [{"role": "user", "content": f"{i}?"}], "chosen": "yes" + "s" * i, "rejected": "no"}
    for i in range(4)
]

registry.register_policy_loss_fn("plain")(
    lambda log_probs, advantages, **_: -2 * log_probs * advantages
)
registry.register_sft_loss_fn("plain")(lambda log_probs, **_: -2 * log_probs)
registry.register_value_loss_fn("plain")(lambda values, returns, **_: abs(values - returns))
registry.register_advantage_estimator("plain")(lambda rewards, **_: rewards)
registry.register_preference_loss_fn("plain")(lambda chosen, rejected, **_: rejected - chosen)


@registry.register_reward_manager("plain")
class Negated(tl.SequenceRewardManager):
    def __call__(self, prompts, completions, **columns):
        return {
            "rewards": -np.asarray(super().__call__(prompts, completions, **columns)["rewards"])
        }


# The value to try. A field that is missing here fails the test.
OTHER = {
    **dict.fromkeys(
        ["advantage_estimator", "policy_loss_fn", "reward_manager", "value_loss_fn", "loss_fn"],
        "plain",
    ),
    **dict.fromkeys(["epsilon", "epsilon_high", "value_clip"], 1e-5),
    **dict.fromkeys(
        ["beta", "entropy_coef", "importance_cap", "gamma", "gae_lambda", "label_smoothing"], 0.3
    ),
    **dict.fromkeys(
        ["desirable_weight", "undesirable_weight", "center_coef", "jsd_beta", "alpha"], 0.3
    ),
    **dict.fromkeys(
        ["distill_temperature", "overlong_penalty", "kl_target", "weight_decay", "expert_balance"],
        0.3,
    ),
    **dict.fromkeys(
        ["temperature", "top_p", "max_grad_norm", "learning_rate", "critic_learning_rate"], 0.003
    ),
    **dict.fromkeys(
        ["num_generations", "num_iterations", "num_mini_batches", "overlong_buffer", "kl_horizon"],
        3,
    ),
    **dict.fromkeys(["max_steps", "num_epochs", "batch_size", "warmup_steps", "seed", "rank"], 3),
    **dict.fromkeys(["max_tokens_to_generate", "max_prompt_length", "top_k"], 3),
    **dict.fromkeys(
        ["max_staleness", "max_sampling_rounds", "checkpoint_every", "eval_every", "patience"], 1
    ),
    **dict.fromkeys(["on_policy_share", "decode_batch_size", "max_skipped_steps"], 1),
    **dict.fromkeys(
        ["mask_truncated", "keep_best", "recompute", "profile", "rank_stabilized", "allow_changes"],
        True,
    ),
    **dict.fromkeys(["whiten_advantages", "length_normalize", "shuffle", "progress"], False),
    **dict.fromkeys(
        ["output_dir", "checkpoint_dir", "algo_variant", "wandb_project", "best_metric"], "other"
    ),
    "reward_weights": [-2.0],
    "dual_clip": 1.001,
    "baseline": "none",
    "max_length": 26,
    "chat_template_kwargs": {"mark": "!"},
    "divergence": "reverse_kl",
    "schedule": "cosine",
    "warmup_ratio": 0.9,
    "keep_checkpoints": 1,
    "branch_from": "other",
    "push_to_hub": "me/other",
    "hub_public": True,
    "optimizer_options": {"b1": 0.1},
    "optimizer": optax.sgd(0.1),
    "micro_batch_tokens": 32,
    "stop_token_ids": list(range(100)),
    "stop_strings": list("abcdefghijklmnopqrstuvwxyz0123456789"),
    "targets": ["q_proj"],
    "base_bits": 8,
    "dropout": 0.5,
    "use_dora": True,
    "rank_pattern": {"lm_head": 1},
    "alpha_pattern": {"lm_head": 1},
    "modules_to_save": ["norm"],
    "ensure_weight_tying": True,
    "trainable": "mlp",
}


class Engine:
    """Gives the first of these samples, as many as are asked for. One of them is cut off."""

    SAMPLES = (
        ([70, 71, 40, 41, 42, 43], "length"),
        ([72, 40, 73, tiny.END], "stop"),
        ([74, tiny.END], "stop"),
    )

    def update_weights(self, weights):
        pass

    def generate(self, requests, config):
        samples = [
            tl.Sample(tokens, [-5.5] * len(tokens), reason) for tokens, reason in self.SAMPLES
        ]
        return [samples[: len(request.seeds)] for request in requests]


def reward(prompts, completions):
    """The samples of the first row are all alike to it.

    One row prefers what the others don't, so that an update also favours a sample with a negative
    advantage. Only then does `dual_clip` act on a whole completion's ratio.
    """
    factors = {"0?": 0, "1?": 1, "2?": -2, "3?": 3}
    return [
        len(text) * factors[prompt[0]["content"]]
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def load(**options):
    model, tokenizer = tiny.load(**options)
    tokenizer.chat_template = TEMPLATE
    return model, tokenizer


def make_learner(learner_name, config, training, rollout=None, engine=None, lora=None):
    kind, (model, tokenizer) = getattr(tl, learner_name), load(lora=lora)
    if isinstance(config, tl.AlgorithmConfig):
        rollout = rollout or tl.RolloutConfig(max_tokens_to_generate=6)
        return kind(
            tl.RLCluster(model, tokenizer, rollout_engine=engine), config, reward, training, rollout
        )
    teacher = (
        {"teacher": tiny.load(tiny.folder(seed=1))[0]} if learner_name == "DistillLearner" else {}
    )
    return kind(model, tokenizer, config, training, **teacher)


def observe(make, rows=ROWS, held_out=None):
    """Returns all that a run shows: its metrics, weights, messages, files and batch sizes."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stderr(io.StringIO()) as said,
        mock.patch.object(budget, "Budget", wraps=budget.Budget) as budgets,
        mock.patch.object(capacity, "Capacity", wraps=capacity.Capacity) as capacities,
    ):
        try:
            learner = make()
            history = learner.train(rows, held_out)
        except tl.UserError as error:
            return f"refused: {error}"
        return {
            "name": learner.name,
            "metrics": [
                {name: x for name, x in step.items() if "second" not in name} for step in history
            ],
            "weights": [value.tobytes() for value in tiny.weights(learner.model).values()],
            "said": re.sub(r"[\d.]+ s\n|" + re.escape(scratch), "", said.getvalue()),
            "files": sorted(
                str(path)
                for pattern in ("*", "*/*", "*/checkpoints/*")
                for path in Path().glob(pattern)
            ),
            "budgets": {(call.args[0], call.args[3]) for call in budgets.call_args_list},
            "capacities": str(capacities.call_args_list),
        }


def assert_each_field_acts(config_class, start, run, skipped=()):
    """`run` takes the fields of a config. Each run is compared with the one on `start`."""
    usual = run(start)
    assert not isinstance(usual, str), usual
    assert run(start) == usual
    ignored = []
    for field in dataclasses.fields(config_class):
        if field.name not in skipped:
            value = (
                other_aggregation(config_class)
                if field.name == "loss_agg_mode"
                else OTHER[field.name]
            )
            ignored += [field.name] if run(start | {field.name: value}) == usual else []
    assert not ignored


def other_aggregation(config_class):
    return (
        "sequence-mean-token-mean" if config_class().loss_agg_mode == "token-mean" else "token-mean"
    )


@pytest.mark.parametrize(
    "name", [name for name, command in COMMANDS.items() if command.action == "train"]
)
def test_each_field_of_an_algorithms_config(name):
    command = COMMANDS[name]
    config_class = next(
        kind for kind in command.settings if issubclass(kind, tl.AlgorithmConfig | SupervisedConfig)
    )
    start = {}
    if issubclass(
        config_class, tl.AlgorithmConfig
    ):  # the second pass sees ratios far enough from 1 to be clipped
        start = {"num_generations": 2, "num_iterations": 2, "num_mini_batches": 1}

    def run(fields):
        training = tiny.training(batch_size=3, max_steps=2, learning_rate=1e-2, shuffle=False)
        return observe(
            lambda: make_learner(
                config_class.learner, config_class(**fields), training, engine=Engine()
            )
        )

    assert_each_field_acts(config_class, start, run)


def test_each_field_of_the_training_config(monkeypatch):
    def run(fields):
        return observe(
            lambda: make_learner("SFTLearner", None, tl.TrainingConfig(**fields)), held_out=ROWS[:1]
        )

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("tunix_like.runs.run.write_report", lambda *_: None)
    later = ["output_dir", "checkpoint_dir", "max_skipped_steps"]
    assert_each_field_acts(tl.TrainingConfig, {"batch_size": 2}, run, skipped=later)
    usual = run({"batch_size": 2})
    assert all(
        "other" in run({"batch_size": 2, name: "other"})["files"] != usual["files"]
        for name in later[:2]
    )
    overflowing = {"batch_size": 2, "num_epochs": 1, "learning_rate": 1e30}
    assert "not finite" in run(overflowing | {"max_skipped_steps": 1}) and isinstance(
        run(overflowing), dict
    )


def test_each_field_of_the_rollout_config():
    def run(fields):
        config, training = tl.GRPOConfig(num_generations=4, beta=0), tiny.training(batch_size=4)
        return observe(
            lambda: make_learner("GRPOLearner", config, training, tl.RolloutConfig(**fields))
        )

    assert_each_field_acts(tl.RolloutConfig, {"max_tokens_to_generate": 6}, run)


def test_each_field_of_the_lora_config():
    def run(fields):
        training = functools.partial(tiny.training, batch_size=2)
        return observe(
            lambda: make_learner("SFTLearner", None, training(), lora=tl.LoRAConfig(**fields))
        )

    assert_each_field_acts(tl.LoRAConfig, {"rank": 2, "targets": ["lm_head"]}, run)


def test_every_public_config_is_covered():
    covered = {kind for command in COMMANDS.values() for kind in command.settings} | {tl.LoRAConfig}
    public = [getattr(tl, name) for name in dir(tl) if name.endswith("Config")]
    assert all(any(issubclass(kind, config) for kind in covered) for config in public)
