import threading

import jax
import numpy as np
import pytest

import tunix_like as tl
from tests import tiny
from tests.learners.test_rl_family import ROWS
from tests.learners.test_supervised import LEARNERS, PAIRS
from tunix_like.cli.main import main
from tunix_like.devices import memory

MESHES = [{"fsdp": 8}, {"tp": 8}, {"fsdp": 4, "tp": 2}]
# The other algorithms run the same programs as these, with another loss.
RL = {
    "grpo": lambda loaded, config: tiny.rl_learner(loaded, learning_rate=config.learning_rate),
    "ppo": lambda loaded, config: tiny.rl_learner(
        loaded,
        tl.PPOLearner,
        tl.PPOConfig(num_iterations=2, num_generations=8),
        learning_rate=config.learning_rate,
    ),
    "online-dpo": lambda loaded, config: tiny.rl_learner(
        loaded,
        tl.OnlineDPOLearner,
        tl.OnlineDPOConfig(num_generations=8),
        learning_rate=config.learning_rate,
    ),
}
APART = {
    "actor": {"fsdp": 2},
    "rollout": {"tp": 2, "first_device": 2},
    "reference": {"data": 1, "first_device": 4},
    "critic": {"fsdp": 3, "first_device": 5},
}


@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("name", [*LEARNERS, *RL])
def test_every_learner_gives_the_one_device_losses(name, mesh):
    def losses(mesh):
        learner = (LEARNERS | RL)[name](tiny.load(mesh=mesh), tiny.training(learning_rate=1e-3))
        return [
            [step["loss"], step["grad_norm"]]
            for step in (learner.step(PAIRS[:3]) for _ in range(2))
        ]

    np.testing.assert_allclose(losses(mesh), losses(tiny.ONE_DEVICE), rtol=1e-3, atol=1e-5)


def test_bytes_on_a_device_fall_with_the_shard_count():
    def held(mesh):
        return memory.device_bytes(tl.SFTLearner(*tiny.load(mesh=mesh)).trainer.arrays())

    whole = held(tiny.ONE_DEVICE)
    assert all(
        held(mesh) < 1.1 * whole / np.prod(list(mesh.values())) for mesh in [{"fsdp": 2}, *MESHES]
    )


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("kind", "config"), [(tl.GRPOLearner, tl.GRPOConfig), (tl.PPOLearner, tl.PPOConfig)]
)
def test_learning_with_each_role_on_its_own_mesh(loaded, kind, config, staleness):
    versions = []

    class Watching(kind):
        def flatten(self, graph):
            versions.append(graph.children[0].version)
            return super().flatten(graph)

    config = config(num_generations=8, beta=0.003, num_iterations=1, max_staleness=staleness)
    learner = tiny.rl_learner(
        loaded,
        Watching,
        config,
        cluster={"role_to_mesh": APART},
        learning_rate=1e-2,
        batch_size=4,
        max_steps=20,
    )
    history = learner.train(ROWS, ROWS)
    assert history[-1]["reward"] > history[0]["reward"] + 0.2
    assert [metrics["staleness"] for metrics in history] == [
        min(step, staleness) for step in range(20)
    ]
    assert sorted(versions) == [max(step - staleness, 0) for step in range(20) for _ in ROWS]
    assert (history[5]["sampler_gap"] > 0.01) == bool(staleness)
    assert jax.tree.leaves(learner.reference.model)[0].devices() == {jax.devices()[4]}


def test_async_training_on_overlapping_meshes_from_the_command_line(folder, tmp_path):
    meshes = '{"actor": {"fsdp": 4}, "rollout": {"data": 4, "first_device": 2}}'
    flags = [
        "--data",
        "sums",
        "--reward",
        "length",
        "--max_steps",
        "4",
        "--batch_size",
        "2",
        "--max_tokens_to_generate",
        "8",
    ]
    main(
        [
            "grpo",
            "--model",
            str(folder),
            "--output_dir",
            str(tmp_path),
            "--role_to_mesh",
            meshes,
            "--max_staleness",
            "1",
            *flags,
        ]
    )
    assert (tmp_path / "metrics.jsonl").read_text().count('"staleness": 1.0') == 3


def test_with_lora_only_the_adapter_moves_again():
    cluster = tl.RLCluster(
        *tiny.load(lora=tl.LoRAConfig(rank=2), compute_dtype="bfloat16"),
        role_to_mesh={tl.Role.ROLLOUT: APART["rollout"]},
    )
    first, second = (cluster.rollout_model().variables() for _ in range(2))
    adapters = [name for name in second if "lora" in name]
    frozen = second.keys() - adapters
    assert adapters and frozen
    assert all(first[name].get_value() is second[name].get_value() for name in frozen)
    for name in adapters:
        value = second[name].get_value()
        assert value.dtype == "bfloat16" and value.devices() == set(jax.devices()[2:4])


def test_the_next_batch_is_scored_while_the_actor_trains(loaded):
    scored, seen = threading.Semaphore(0), []

    def reward(completions):
        scored.release()
        return tiny.share_of_letters(completions)

    class Waiting(tl.GRPOLearner):
        def compute_advantages(self, batch):
            seen.extend(scored.acquire(timeout=60) for _ in range(2 if not seen else 0))
            return super().compute_advantages(batch)

    tiny.rl_learner(
        loaded, Waiting, tl.GRPOConfig(max_staleness=1), reward, batch_size=4, max_steps=2
    ).train(ROWS)
    assert seen == [True, True]


@pytest.mark.parametrize("side", ["reward", "update"])
def test_a_failure_on_either_side_stops_the_run_with_its_own_error(loaded, side):
    class Failing(tl.GRPOLearner):
        def compute_advantages(self, batch):
            assert side != "update" or self.steps_done < 2, "update broke"
            return super().compute_advantages(batch)

    def reward(completions, last):
        assert side != "reward" or not last[0], "reward broke"
        return tiny.share_of_letters(completions)

    learner = tiny.rl_learner(
        loaded, Failing, tl.GRPOConfig(max_staleness=2), reward, batch_size=1, shuffle=False
    )
    with pytest.raises((AssertionError, tl.UserError), match=f"{side} broke"):
        learner.train([{"prompt": "a", "last": i == 2} for i in range(9)])
    assert learner.steps_done == 2 and not any(
        thread.name.startswith("prepare") for thread in threading.enumerate()
    )


def test_a_deep_model_does_not_starve_the_threads_of_several_cpu_devices():
    learner = tl.SFTLearner(
        *tiny.load(tiny.folder(num_hidden_layers=40), mesh={"fsdp": 4, "tp": 2})
    )
    assert learner.step(PAIRS)["grad_norm"] > 0
