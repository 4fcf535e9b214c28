"""Times the start of training on gzipped shards, and measures the peak memory.

    python -m benchmarks.shards --rows 250000 1000000 4000000

Each size runs `tunix-like sft` on a tiny model in a process of its own. The clock runs from the
start of that process to the end of its first step, so it includes imports and compilation.
"""

import argparse
import gzip
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARDS = 100


def write_shards(folder, row_count):
    """Writes conversations of about 500 bytes, and returns their size."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(rng.choices(words, k=30)) for _ in range(20_000)]
    size = 0
    for shard in range(SHARDS):
        lines = []
        for number in range(shard, row_count, SHARDS):
            question = {"role": "user", "content": f"{number}: {rng.choice(texts)}"}
            answer = {"role": "assistant", "content": rng.choice(texts)}
            lines.append(json.dumps({"messages": [question, answer]}) + "\n")
        text = "".join(lines).encode()
        (folder / f"part-{shard}.jsonl.gz").write_bytes(gzip.compress(text, compresslevel=1))
        size += len(text)
    return size


def train_one_step(started, flags):
    """Runs the command, and prints what it had cost when its first step was reported."""
    from tunix_like.cli.main import main
    from tunix_like.runs.run import Run

    def report_step(*_):
        # `getrusage` would count the parent's memory too.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        print(
            f"first step after {time.time() - started:.1f} s "
            f"({time.process_time():.1f} s of CPU), "
            f"peak memory {int(peak) / 1024:,.0f} MiB"
        )

    Run.report_step = report_step
    main(["sft", *flags, "--max_steps", "1", "--batch_size", "8", "--progress", "false"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    if arguments.started:
        train_one_step(arguments.started, flags)
        return

    from tests import tiny

    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as output:
            size = write_shards(Path(data), row_count)
            print(f"{row_count:,} rows, {size / 1e6:,.0f} MB of text:", end=" ", flush=True)
            model = tiny.folder(max_position_embeddings=1024)
            paths = ["--model", str(model), "--data", data, "--output_dir", output]
            child = [sys.executable, "-m", "benchmarks.shards", "--started", str(time.time())]
            subprocess.run([*child, *paths, *flags], check=True)


if __name__ == "__main__":
    main()
