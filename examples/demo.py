"""Teaches a small model to add with GRPO, and measures it on sums that it never saw."""

import argparse
import time

import tunix_like as tl
from tunix_like.rewards.answers import last_number

SHORT, LONG = 16, 128


def report(title, sampler, rows):
    print(f"\n{title}")
    for limit in (SHORT, LONG):
        greedy = tl.RolloutConfig(max_tokens_to_generate=limit, temperature=0)
        texts = [completion.text for completion in sampler.generate([row["prompt"] for row in rows], greedy)]
        right = sum(last_number(texts, [row["answer"] for row in rows]))
        print(f"  {right / len(rows):4.0%} of {len(rows)} unseen sums are right within {limit} tokens")
    for row, text in list(zip(rows, texts, strict=True))[:: len(rows) // 3 + 1]:
        print(f"  {row['prompt'][0]['content']:18} {text!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    model, tokenizer = tl.load(args.model)
    sampler, unseen = tl.Sampler(model, tokenizer), tl.data.sums("test")
    report("Before training:", sampler, unseen)

    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(actor=model, tokenizer=tokenizer),
        algo_config=tl.GRPOConfig(num_generations=8, beta=0.0),
        reward_fns=[last_number],
        training_config=tl.TrainingConfig(max_steps=args.steps, batch_size=4, learning_rate=4e-6, seed=args.seed),
        rollout_config=tl.RolloutConfig(max_tokens_to_generate=SHORT),
    )
    began = time.perf_counter()
    learner.train(tl.data.sums("train"))
    report(f"After {args.steps} steps, which took {time.perf_counter() - began:.0f} s:", sampler, unseen)
    print(
        f"\nMuch of the gain within {SHORT} tokens is brevity: the model learns to reach its answer before it is cut "
        f"off.\nThe figures within {LONG} tokens show how much of the gain is left without that."
    )


if __name__ == "__main__":
    main()
