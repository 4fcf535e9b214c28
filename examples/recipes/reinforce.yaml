# REINFORCE on translation, rewarded by chrF:
#   tunix-like reinforce --config examples/recipes/reinforce.yaml --data '{"source": "en.txt", "reference": "de.txt"}'
# With a scorer that needs no reference, such as cometkiwi, give the source file alone.
model: Qwen/Qwen3-0.6B
data:
  source: source.txt
  reference: reference.txt
prompt_template: "Translate into German. Reply with the translation alone.\n\n{source}"
chat: true
chat_template_kwargs:
  enable_thinking: false
reward: chrf
baseline: batch_mean
beta: 0.05
max_tokens_to_generate: 128
batch_size: 32
learning_rate: 1.0e-6
max_steps: 200
output_dir: out/reinforce
