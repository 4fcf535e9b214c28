"""Runs each workload on this library and on the peers, one after another, and prints the ratios."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import operations, workloads

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = {
    "tunix": ["google-tunix==0.1.8", "jax<0.12.2"],
    "trl": ["torch==2.13.0", "trl==1.21.0", "datasets", "peft"],
}
GPU_REQUIREMENTS = {"tunix": ["jax[cuda13]", "tokamax"], "trl": []}


def peer_python(peer, args):
    """Returns the interpreter named for a peer, or that of an environment made on first use."""
    if named := getattr(args, peer):
        return named
    folder = ROOT / f".venv-{peer}"
    if not (folder / "ready").exists():
        subprocess.run(
            [args.python312 if peer == "tunix" else sys.executable, "-m", "venv", folder],
            check=True,
        )
        wanted = REQUIREMENTS[peer] + (GPU_REQUIREMENTS[peer] if args.device == "gpu" else [])
        subprocess.run([folder / "bin/pip", "install", "--quiet", *wanted], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def run(python, module, *arguments):
    """Runs a module in its own process, with no compilation cache, and returns its last line."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        [python, "-m", module, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{module} failed:\n{done.stderr[-3000:]}")
    return done.stdout.strip().rpartition("\n")[2]


def compare(name, work, model, args):
    pythons = {"ours": sys.executable} | {
        peer: peer_python(peer, args) for peer in work.micro if peer in args.peers
    }
    results = {}
    for contender, python in pythons.items():
        with tempfile.TemporaryDirectory() as scratch:
            settings = json.dumps(dataclasses.asdict(work))
            result = json.loads(
                run(python, f"benchmarks.time_{contender}", settings, model, scratch)
            )
        seconds = result["seconds"]
        results[contender] = (
            statistics.median(seconds[work.warmup :]) if work.warmup else sum(seconds)
        )
        unit = "a step" if work.warmup else f"for {work.steps} steps"
        ratio = f"  {results[contender] / results['ours']:.2f}x ours"
        if contender == "ours":
            needed = operations.per_step(work)
            ratio = f"  {needed / results['ours'] / 1e9:.0f} GFLOP/s" if needed else ""
        print(
            f"{name:22} {contender:6} {results[contender]:8.3f} s {unit}{ratio}  "
            f"({result['version']}; first {seconds[0]:.1f} s, all {sum(seconds):.1f} s)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run; default: all")
    parser.add_argument("--device", choices=workloads.WORKLOADS, default="cpu")
    parser.add_argument("--peers", nargs="*", choices=REQUIREMENTS, default=list(REQUIREMENTS))
    parser.add_argument(
        "--python312", default="python3.12", help="makes Tunix's environment, which needs 3.12"
    )
    for peer in REQUIREMENTS:
        parser.add_argument(
            f"--{peer}", metavar="PYTHON", help=f"an interpreter that already has {peer}"
        )
    args = parser.parse_args()
    known = workloads.WORKLOADS[args.device]
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; there are {', '.join(known)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or known:
            work = known[name]
            model = (
                f"{scratch}/{work.model}-{work.stop_rate}"
                if work.model in workloads.CONFIGS
                else work.model
            )
            if work.model in workloads.CONFIGS and not Path(model).exists():
                run(
                    sys.executable,
                    "benchmarks.random_model",
                    work.model,
                    model,
                    str(work.stop_rate),
                )
            compare(name, work, model, args)


main()
