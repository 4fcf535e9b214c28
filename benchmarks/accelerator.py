"""Runs everything that is worth running when a GPU is at hand, and adds the results to one file.

Each piece is a process of its own, and is stopped before ten minutes. Nothing is downloaded or
installed: a peer is timed only if this interpreter, or an environment that `make bench` made,
already has it.
"""

import argparse
import contextlib
import datetime
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import workloads

ROOT = Path(__file__).resolve().parent.parent
SECONDS_A_PIECE = 570
PEERS = ("tunix", "trl")
KERNEL_TESTS = [f"tests/kernels/test_{name}.py" for name in ("attention", "head", "sampling")]


def find_device():
    """Asked in a process apart, which gives the GPU's memory back."""
    script = "import tunix_like, jax; print(jax.default_backend())"
    backend = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    ).stdout.strip()
    return "gpu" if backend in ("gpu", "tpu") else "cpu"


def installed_peers():
    """The interpreter of each peer that there is one for."""
    found = {peer: sys.executable for peer in PEERS if importlib.util.find_spec(peer)}
    made = [peer for peer in PEERS if (ROOT / f".venv-{peer}/ready").exists()]
    return found | {peer: str(ROOT / f".venv-{peer}/bin/python") for peer in made}


def pieces(device):
    """The arguments of `python -m` for each piece, by its name."""
    found = {
        "check": ["tunix_like", "check"],
        "kernels": ["pytest", "-q", "--tb=short", *KERNEL_TESTS],
        "learning": ["benchmarks.learning"],
        "learning-float16": ["benchmarks.learning", "--compute_dtype", "float16"],
    }
    offline = {
        name: work
        for name, work in workloads.WORKLOADS[device].items()
        if work.model in workloads.CONFIGS
    }
    for name in offline:
        found[name] = ["benchmarks", name, "--device", device, "--peers"]
    for peer, python in installed_peers().items():
        for name in (name for name, work in offline.items() if peer in work.micro):
            found[f"{name}:{peer}"] = [*found[name], peer, f"--{peer}", python]
    return found


def run(arguments):
    """Returns how the piece ended, and all that it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, start_new_session=True, **pipes
    ) as process:
        try:
            output = process.communicate(timeout=SECONDS_A_PIECE)[0]
            return "FAILED" if process.returncode else "ok", output
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "TIMED OUT", process.communicate()[0]
        finally:
            # A contender that is left running would keep the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("names", nargs="*", help="pieces to run; default: all")
    parser.add_argument("--list", action="store_true", help="print the pieces' names, and run none")
    parser.add_argument("--output", type=Path, default=ROOT / "accelerator.txt")
    args, device = parser.parse_args(), find_device()
    # Exiting in this way also ends the piece that is under way.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    known = pieces(device)
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown pieces {sorted(unknown)}; there are {', '.join(known)}")
    if args.list:
        print("\n".join(known))
        return
    if device == "cpu":
        print("JAX sees no accelerator, so this is a rehearsal on the CPU.")
    failed = []
    for name in args.names or known:
        began = time.perf_counter()
        ending, output = run(known[name])
        now = datetime.datetime.now(datetime.UTC)
        seconds = time.perf_counter() - began
        title = f"## {name} on the {device}: {ending} after {seconds:.0f} s, {now:%F %R} UTC"
        section = f"{title}\n$ python -m {shlex.join(known[name])}\n{output}"
        with args.output.open("a", encoding="utf-8") as results:
            print(section, file=results)
        print(section, flush=True)
        failed += [] if ending == "ok" else [name]
    print(f"The results are in {args.output}.")
    sys.exit(f"These did not pass: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
