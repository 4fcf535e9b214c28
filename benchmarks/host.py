"""Times how long the devices wait for the host in a GRPO step.

The step is a dry run's, of Qwen3-0.6B's shape on eight H100s, with SmolLM2's tokenizer and
template. Each program keeps the devices busy for its estimated time, and the host really waits for
their results. The rest of the step's time is the host's. No reward function is called. To time one
host among several, it is given copies of its own results as the others', and sending takes no time.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import cloudpickle

import tunix_like as tl
from benchmarks import workloads
from tunix_like.data.order import Order
from tunix_like.devices import hosts
from tunix_like.models.hf import folder as files
from tunix_like.runs.row_stream import RowStream

STEPS, WARMUP = 9, 2


class Timeline:
    """Makes a dry run's programs take their estimated time."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.device_seconds = self.device_free_at = 0.0

    def launching(self, launch):
        def call(*arguments):
            start = max(time.perf_counter(), self.device_free_at)
            result = launch(*arguments)
            seconds = self.simulation.launches.pop().cost.seconds
            # The dry run's own accounting does not count as the host's time.
            self.device_free_at = max(start + seconds, time.perf_counter())
            self.device_seconds += self.device_free_at - start
            return result

        return call

    def fetching(self, value):
        def call(array):
            time.sleep(max(self.device_free_at - time.perf_counter(), 0))
            return value(array)

        return call


def as_first_of(count):
    """Makes this process the first of `count` hosts, whose results all look like its own."""

    def gather(compute):
        sent = cloudpickle.dumps(compute())
        hosts.wait_for_background_work()
        return [cloudpickle.loads(sent) for _ in range(count)]

    return (
        mock.patch.multiple(hosts, gather=gather, count=lambda: count)
        if count > 1
        else contextlib.nullcontext()
    )


def write_model(folder):
    source = files.locate(workloads.SMOLLM2, files.SMALL_FILES)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    vocabulary = json.loads((source / "config.json").read_text())["vocab_size"]
    (folder / "config.json").write_text(
        json.dumps(workloads.CONFIGS["qwen3-0.6b"] | {"vocab_size": vocabulary})
    )
    return folder


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("gsm8k", help="a local copy of GSM8K's training file")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2, 4, 8])
    args = parser.parse_args()
    tl.configure_process()
    order = Order(tl.data.gsm8k("train", args.gsm8k), seed=0, shuffle=True)
    with tempfile.TemporaryDirectory() as scratch, tl.dry_run("h100:8") as dry_run:
        cluster = tl.RLCluster(*tl.load(write_model(Path(scratch, "model"))))
        config = tl.TrainingConfig(batch_size=args.rows, max_steps=STEPS)
        learner = tl.GRPOLearner(cluster, None, workloads.reward, config)
        simulation = dry_run.simulation
        timeline = Timeline(simulation)
        simulation.launch, simulation.value = (
            timeline.launching(simulation.launch),
            timeline.fetching(simulation.value),
        )
        for count in args.hosts:
            host, device = [], []
            with as_first_of(count), learner._using(RowStream(order)), learner._feed() as feed:
                for step in range(STEPS):
                    began, timeline.device_seconds = time.perf_counter(), 0.0
                    learner._finish_step(feed.next(step, STEPS), began)
                    host.append(
                        max(time.perf_counter(), timeline.device_free_at)
                        - began
                        - timeline.device_seconds
                    )
                    device.append(timeline.device_seconds)
            host_ms, device_ms = (
                1e3 * statistics.median(seconds[WARMUP:]) for seconds in (host, device)
            )
            print(
                f"{args.rows} x 8, one of {count} hosts: {host_ms:.0f} ms, "
                f"beside {device_ms:.0f} ms on the devices"
            )


if __name__ == "__main__":
    main()
