"""PPO on sums, with a critic and a KL coefficient that adapts."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: int = 20,
    batch_size: int = 32,
    output_dir: str = "out/ppo",
):
    learner = tl.PPOLearner(
        rl_cluster=tl.RLCluster(*tl.load(model)),
        algo_config=tl.PPOConfig(num_iterations=1, kl_target=6.0),
        reward_fns=["last_number"],
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=batch_size, learning_rate=4e-6, output_dir=output_dir
        ),
        rollout_config=tl.RolloutConfig(max_tokens_to_generate=16),
    )
    learner.train(tl.data.sums("train"), tl.data.sums("test"))


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
