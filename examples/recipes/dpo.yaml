# DPO on rows with prompt, chosen and rejected:
#   tunix-like dpo --config examples/recipes/dpo.yaml --data pairs.jsonl
model: Qwen/Qwen3-0.6B
data: pairs.jsonl
beta: 0.1
batch_size: 16
schedule: cosine
warmup_steps: 10
output_dir: out/dpo
