"""Teaches a small model to add with GRPO, and measures it on sums that it never saw."""

import time

import jsonargparse

import tunix_like as tl
from tunix_like.rewards.answers import last_number

SHORT, LONG = 16, 128


def report(title, sampler, rows):
    print(f"\n{title}")
    for limit in (SHORT, LONG):
        greedy = tl.RolloutConfig(max_tokens_to_generate=limit, temperature=0)
        texts = [
            completion.text
            for completion in sampler.generate([row["prompt"] for row in rows], greedy)
        ]
        right = sum(last_number(texts, [row["answer"] for row in rows]))
        print(
            f"  {right / len(rows):4.0%} of {len(rows)} unseen sums are right within {limit} tokens"
        )
    for row, text in list(zip(rows, texts, strict=True))[:: len(rows) // 3 + 1]:
        print(f"  {row['prompt'][0]['content']:18} {text!r}")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 20, seed: int = 0):
    tl.configure_process()
    actor, tokenizer = tl.load(model)
    sampler, unseen = tl.Sampler(actor, tokenizer), tl.data.sums("test")
    report("Before training:", sampler, unseen)

    learner = tl.GRPOLearner(
        rl_cluster=tl.RLCluster(actor=actor, tokenizer=tokenizer),
        algo_config=tl.GRPOConfig(num_generations=8, beta=0.0),
        reward_fns=[last_number],
        training_config=tl.TrainingConfig(
            max_steps=steps, batch_size=4, learning_rate=4e-6, seed=seed
        ),
        rollout_config=tl.RolloutConfig(max_tokens_to_generate=SHORT),
    )
    began = time.perf_counter()
    learner.train(tl.data.sums("train"))
    report(f"After {steps} steps, which took {time.perf_counter() - began:.0f} s:", sampler, unseen)
    print(
        f"\nMuch of the gain within {SHORT} tokens is brevity: "
        "the model learns to reach its answer before it is cut "
        f"off.\nThe figures within {LONG} tokens show how much of the gain is left without that."
    )


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
