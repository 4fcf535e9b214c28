"""SFT with LoRA, keeping the adapter with the lowest held-out loss."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "Qwen/Qwen3-0.6B",
    data: str | None = None,
    rank: int = 16,
    steps: int = 200,
    batch_size: int = 16,
    output_dir: str = "out/sft_lora",
):
    """
    Args:
        data: A file of conversations, or of prompts and completions. The default is the built-in
            sums.
    """
    rows = tl.data.read(data) if data else tl.data.sums()
    held_out = min(max(len(rows) // 10, 1), 256)
    config = tl.TrainingConfig(
        max_steps=steps,
        batch_size=batch_size,
        eval_every=10,
        keep_best=True,
        patience=3,
        output_dir=output_dir,
    )
    learner = tl.SFTLearner(*tl.load(model, lora=tl.LoRAConfig(rank=rank)), training_config=config)
    learner.train(rows[held_out:], rows[:held_out])


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
