# PPO on sums, which a CPU can run:
#   tunix-like ppo --config examples/recipes/ppo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sums
eval_data: sums:test
reward: last_number
num_iterations: 1
kl_target: 6.0
max_tokens_to_generate: 16
batch_size: 32
learning_rate: 4.0e-6
max_steps: 20
output_dir: out/ppo
