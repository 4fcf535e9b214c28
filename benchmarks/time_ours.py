"""One workload on this library, with default settings."""

import importlib.metadata

import tunix_like as tl
from benchmarks import workloads

tl.configure_process()
work, folder, scratch = workloads.from_command_line()
model, tokenizer = tl.load(
    folder, lora=tl.LoRAConfig(rank=work.lora_rank) if work.lora_rank else None
)
clock = workloads.Clock()
training = tl.TrainingConfig(batch_size=work.rows, learning_rate=work.learning_rate)
rollout = (
    tl.RolloutConfig(max_tokens_to_generate=work.completion)
    if isinstance(work.completion, int)
    else None
)


def learn(learner):
    def step(rows):
        metrics = learner.step(rows)
        print(
            {
                name: round(value, 3)
                for name, value in metrics.items()
                if name.startswith(("seconds/", "tokens"))
            }
        )

    clock.time(step, work.batches())


def rl(kind, config):
    learn(kind(tl.RLCluster(model, tokenizer), config, [workloads.reward], training, rollout))


def sample():
    sampler = tl.Sampler(model, tokenizer)
    clock.time(
        lambda rows: sampler.generate([row["prompt"] for row in rows], rollout), work.batches()
    )


def checkpoint():
    from etils import epath

    from tunix_like.runs.checkpoint_writer import CheckpointWriter

    arrays = tl.SFTLearner(model, tokenizer).trainer.arrays()
    saved = CheckpointWriter(epath.Path(scratch), keep=2)
    clock.time(lambda step: (saved.save(step + 1, arrays, {}, {}), saved.wait()), range(work.steps))


def read():
    def tokenize(path):
        rows, examples = tl.data.read(path), tl.SFTLearner(model, tokenizer).examples
        for i in range(len(rows)):
            examples.supervised(rows[i])

    clock.time(tokenize, [workloads.write_rows(work, scratch)])


{
    "grpo": lambda: rl(tl.GRPOLearner, tl.GRPOConfig(num_generations=work.group, beta=work.beta)),
    "ppo": lambda: rl(tl.PPOLearner, tl.PPOConfig(num_iterations=work.epochs, beta=work.beta)),
    "sft": lambda: learn(tl.SFTLearner(model, tokenizer, training_config=training)),
    "dpo": lambda: learn(tl.DPOLearner(model, tokenizer, training_config=training)),
    "sample": sample,
    "load": lambda: clock.time(tl.load, [folder] * work.steps),
    "export": lambda: clock.time(
        lambda path: tl.export(model, tokenizer, path), [scratch] * work.steps
    ),
    "checkpoint": checkpoint,
    "read": read,
}[work.task]()
clock.report(f"jax {importlib.metadata.version('jax')}")
