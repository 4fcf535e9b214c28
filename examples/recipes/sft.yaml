# SFT with LoRA, which stops once the held-out loss no longer falls:
#   tunix-like sft --config examples/recipes/sft.yaml --data chats.jsonl --eval_data held_out.jsonl
model: Qwen/Qwen3-0.6B
data: sums
eval_data: sums:test
lora:
  rank: 16
batch_size: 16
num_epochs: 3
eval_every: 10
keep_best: true
patience: 3
output_dir: out/sft_lora
