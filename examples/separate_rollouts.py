"""GRPO that samples the next batch on half of the devices while the other half trains."""

import jax
import jsonargparse

import tunix_like as tl


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 20, batch_size: int = 4):
    jax.config.update("jax_num_cpu_devices", 2)  # so that a machine without accelerators can try it
    half = max(jax.device_count() // 2, 1)
    training, sampling = {"fsdp": half}, {"data": half, "first_device": jax.device_count() - half}
    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(
            *tl.load(model, mesh=training), role_to_mesh={tl.Role.ROLLOUT: sampling}
        ),
        algo_config=tl.GRPOConfig(max_staleness=1),
        reward_fns=["last_number"],
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=batch_size, learning_rate=4e-6
        ),
        rollout_config=tl.RolloutConfig(max_tokens_to_generate=16),
    )
    last = learner.train(tl.data.sums())[-1]
    print(f"The last batch was sampled {last['staleness']:.0f} step before it was learned from.")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
