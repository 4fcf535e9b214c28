# GRPO on GSM8K:
#   tunix-like grpo --config examples/recipes/grpo.yaml
model: Qwen/Qwen3-0.6B
data: gsm8k
eval_data: gsm8k:test
reward: [gsm8k, last_number]
reward_weights: [0.8, 0.2]
chat_template_kwargs:
  enable_thinking: false
max_tokens_to_generate: 512
batch_size: 32
max_steps: 200
eval_every: 50
output_dir: out/grpo_gsm8k
