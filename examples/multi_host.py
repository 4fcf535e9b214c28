"""SFT with the weights sharded over several hosts. Run the same command on each of them."""

import jax
import jsonargparse

import tunix_like as tl


def main(
    model: str = "Qwen/Qwen3-8B",
    data: str | None = None,
    steps: int = 100,
    batch_size: int = 64,
    output_dir: str = "out/multi_host",
    checkpoint_dir: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
):
    """
    Args:
        data: A file that every host can read. The default is the built-in sums.
        checkpoint_dir: A gs:// path, unless every host sees output_dir.
        coordinator: HOST:PORT of process 0. TPU VMs and Slurm need neither this nor the next two.
    """
    tl.configure_process()
    tl.initialize(coordinator, num_processes, process_id)
    loaded = tl.load(model, mesh={"fsdp": jax.device_count()})
    config = tl.TrainingConfig(
        max_steps=steps, batch_size=batch_size, output_dir=output_dir, checkpoint_dir=checkpoint_dir
    )
    tl.SFTLearner(*loaded, training_config=config).train(
        tl.data.read(data) if data else tl.data.sums()
    )
    print(
        f"Host {jax.process_index()} held "
        f"{jax.local_device_count()} of {jax.device_count()} shards."
    )


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
