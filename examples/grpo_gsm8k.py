"""GRPO on GSM8K, scored strictly and leniently on the whole test set, before and after."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "Qwen/Qwen3-0.6B",
    train_data: str | None = None,
    test_data: str | None = None,
    steps: int = 200,
    batch_size: int = 32,
    max_tokens: int = 512,
    output_dir: str = "out/grpo_gsm8k",
):
    """
    Args:
        train_data: A local copy of GSM8K's train.jsonl. By default it is downloaded.
        test_data: Likewise for test.jsonl.
    """
    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(*tl.load(model)),
        # Strictly, the answer must follow "####". Leniently, it is the last number, which earns
        # a little.
        reward_fns=["gsm8k", "last_number"],
        algo_config=tl.GRPOConfig(reward_weights=[0.8, 0.2]),
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=batch_size, output_dir=output_dir
        ),
        rollout_config=tl.RolloutConfig(
            max_tokens_to_generate=max_tokens, chat_template_kwargs={"enable_thinking": False}
        ),
    )
    test = tl.data.gsm8k("test", test_data)

    class Scores(tl.Callback):
        def on_evaluation(self, learner, metrics):
            strict, lenient = metrics["eval/rewards/gsm8k"], metrics["eval/rewards/last_number"]
            print(
                f"Step {learner.steps_done}, {len(test)} problems: "
                f"{strict:.1%} strictly, {lenient:.1%} leniently"
            )

    learner.train(tl.data.gsm8k("train", train_data), test, callbacks=[Scores()])


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
