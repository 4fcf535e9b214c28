"""GRPO on GSM8K, with a calculator that the model may call."""

import argparse

import tunix_like as tl


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--data", help="a local copy of GSM8K's train.jsonl; by default it is downloaded")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--max_tokens_to_generate", type=int, default=384, help="in each turn")
    parser.add_argument("--output_dir")
    args = parser.parse_args(arguments)

    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(*tl.load(args.model)),
        reward_fns=["last_number"],
        training_config=tl.TrainingConfig(max_steps=args.steps, batch_size=args.batch_size, output_dir=args.output_dir),
        rollout_config=tl.RolloutConfig(
            max_tokens_to_generate=args.max_tokens_to_generate, chat_template_kwargs={"enable_thinking": False}
        ),
        rollouts=tl.ToolUse([tl.calculator], max_turns=6, max_total_tokens=2048),
    )
    for metrics in learner.train(tl.data.gsm8k("train", args.data))[-1:]:
        print(f"Last step: {metrics['reward']:.0%} right, with {metrics['tools/calls']:.2f} calls an episode.")


if __name__ == "__main__":
    main()
