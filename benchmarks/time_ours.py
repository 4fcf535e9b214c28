"""One workload on this library, with default settings."""

import importlib.metadata

import tunix_like as tl
from benchmarks import workloads

work, folder = workloads.from_command_line()
model, tokenizer = tl.load(folder)
clock = workloads.Clock()
training = tl.TrainingConfig(batch_size=work.rows, learning_rate=work.learning_rate)

rows = work.data()
if work.task == "grpo":
    learner = tl.GRPOLearner(
        tl.RLCluster(model, tokenizer),
        tl.GRPOConfig(num_generations=work.group, beta=work.beta),
        [workloads.reward],
        training,
        tl.RolloutConfig(max_tokens_to_generate=work.completion),
    )
else:
    learner = {"sft": tl.SFTLearner, "dpo": tl.DPOLearner}[work.task](model, tokenizer, training_config=training)
clock.start()
for start in range(0, len(rows), work.rows):
    metrics = learner.step(rows[start : start + work.rows])
    clock.mark()
    print({name: round(value, 3) for name, value in metrics.items() if name.startswith("seconds/")})
clock.report(f"jax {importlib.metadata.version('jax')}")
