"""DPO on pairs of a better and a worse answer."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "Qwen/Qwen3-0.6B",
    data: str | None = None,
    beta: float = 0.1,
    steps: int = 50,
    batch_size: int = 16,
    output_dir: str = "out/dpo",
):
    """
    Args:
        data: A file with prompt, chosen and rejected. The default prefers a right sum to one
            that is off by one.
    """
    sums = [
        {
            "prompt": row["prompt"],
            "chosen": str(row["answer"]),
            "rejected": str(row["answer"] + (-1) ** i),
        }
        for i, row in enumerate(tl.data.sums())
    ]
    rows = tl.data.read(data) if data else sums
    held_out = min(max(len(rows) // 10, 1), 256)
    config = tl.TrainingConfig(max_steps=steps, batch_size=batch_size, output_dir=output_dir)
    tl.DPOLearner(*tl.load(model), tl.DPOConfig(beta=beta), config).train(
        rows[held_out:], rows[:held_out]
    )


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
