"""GRPO on GSM8K, with a calculator that the model may call."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "Qwen/Qwen3-0.6B",
    data: str | None = None,
    steps: int = 100,
    batch_size: int = 16,
    max_tokens: int = 384,
    output_dir: str | None = None,
):
    """
    Args:
        data: A local copy of GSM8K's train.jsonl. By default it is downloaded.
        max_tokens: In each turn.
    """
    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(*tl.load(model)),
        reward_fns=["last_number"],
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=batch_size, output_dir=output_dir
        ),
        rollout_config=tl.RolloutConfig(
            max_tokens_to_generate=max_tokens, chat_template_kwargs={"enable_thinking": False}
        ),
        rollouts=tl.ToolUse([tl.calculator], max_turns=6, max_total_tokens=2048),
    )
    for metrics in learner.train(tl.data.gsm8k("train", data))[-1:]:
        print(
            f"Last step: {metrics['reward']:.0%} right, "
            f"with {metrics['tools/calls']:.2f} calls an episode."
        )


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
