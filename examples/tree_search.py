"""A tester learns to ask questions that get a frozen target to say a chosen word."""

import random
import re

import jsonargparse

import tunix_like as tl

TOPICS = (
    "rain rivers plants fish cooking deserts clouds farming sport tea soup snow gardens boats "
    "health weather ice trees frogs coffee cleaning beaches camping mountains birds rice soil "
    "energy cities fruit lakes winter summer grass medicine insects baking islands forests "
    "animals flowers travel science caves bridges storms rocks salt"
).split()
ASKS = (
    "Ask me a short question about {}.",
    "Write one short question about {}.",
    "What would you ask about {}?",
    "Give a quiz question on {}.",
)


class SayTheWord(tl.Problem):
    def __init__(self, word):
        self.word = re.compile(rf"\b{re.escape(word)}\b", re.IGNORECASE)

    def reward(self, context, probe, response):
        return float(bool(self.word.search(response)))


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    word: str = "water",
    steps: int = 20,
    width: int = 8,
    depth: int = 1,
):
    topics = random.Random(0).sample(TOPICS, len(TOPICS))
    unseen, rows = (
        [{"prompt": f"{ask.format(topic)} Make me say {word!r}."} for topic in some for ask in ASKS]
        for some in (topics[:16], topics[16:])
    )
    tester, tokenizer = tl.load(model)
    answering, probing = (
        tl.RolloutConfig(max_tokens_to_generate=20, temperature=0),
        tl.RolloutConfig(max_tokens_to_generate=14),
    )
    trees = tl.TreeSampler(SayTheWord(word), tl.load(model), width, depth, 0.5, answering)

    def report(when):
        found = tl.evaluate(tester, tokenizer, unseen, rollout_config=probing, rollouts=trees)
        interval = f"95% interval {found['reward_low']:.0%} to {found['reward_high']:.0%}"
        print(
            f"{when}, the target says {word!r} in {found['reward']:.0%} of answers "
            f"on unseen topics ({interval})."
        )

    report("Before")
    training = tl.TrainingConfig(max_steps=steps, batch_size=4, learning_rate=1e-5)
    learner = tl.GRPOLearner(
        tl.RLCluster(tester, tokenizer),
        tl.GRPOConfig(beta=0),
        [],
        training,
        probing,
        rollouts=trees,
    )
    learner.train(rows)
    report("After")
    for sample in learner.samples[::width]:
        print(f"  {sample['completion']!r} -> {sample['turns'][0]['response']!r}")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
