"""SFT at several learning rates. Only the first run compiles, since the rate is an argument."""

import jsonargparse

import tunix_like as tl


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rates: tuple[float, ...] = (1e-6, 1e-5, 1e-4, 1e-3),
    steps: int = 10,
    batch_size: int = 16,
    output_dir: str = "out/sweep",
):
    folders = [f"{output_dir}/rate-{rate:g}" for rate in rates]
    for rate, folder in zip(rates, folders, strict=True):
        config = tl.TrainingConfig(
            learning_rate=rate,
            max_steps=steps,
            batch_size=batch_size,
            output_dir=folder,
            progress=False,
        )
        history = tl.SFTLearner(*tl.load(model), training_config=config).train(
            tl.data.sums(), tl.data.sums("test")
        )
        if history:  # a finished run has nothing left to do
            first, loss = history[0]["seconds/step"], history[-1]["eval/loss"]
            print(f"Rate {rate:g}: held-out loss {loss:.3f}. The first step took {first:.2f} s.")
    tl.plot(folders, metrics=["loss", "grad_norm"]).savefig(f"{output_dir}/sweep.png", dpi=150)
    print(f"See {output_dir}/sweep.png and {tl.write_report(folders, f'{output_dir}/report.html')}")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
