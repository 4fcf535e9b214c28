"""Runs each test of the machine, and prints a line for it. It uses no network."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax

from tunix_like.devices import hosts, sharding, startup
from tunix_like.diagnostics import machine, random_model, trials
from tunix_like.kernels import selection
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.hf.load import build

# The kernels are tested on the attention layers of real models. Each entry gives the number of
# query heads, the number of key-value heads, the head size and the options.
ATTENTION_LAYERS = [
    (16, 8, 128, AttentionOptions(128**-0.5)),  # Qwen3
    (9, 3, 64, AttentionOptions(64**-0.5)),  # SmolLM2
    (4, 1, 256, AttentionOptions(256**-0.5, window=512)),  # Gemma 3
    (8, 4, 256, AttentionOptions(256**-0.5, window=4096, soft_cap=50.0)),  # Gemma 2
]

Trial = Callable[[Path, trials.Size, machine.Limits], trials.Outcome]


def check() -> bool:
    """Tests the fused kernels, SFT and GRPO on this machine, and returns whether all passed."""
    began = time.perf_counter()
    startup.prepare()
    for line in machine.describe():
        _say(line)

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        size = trials.size_for_this_machine()
        random_model.write(folder, size.config)
        dtype = build(folder, sharding.make_mesh()).compute_dtype

        limits = machine.measure_limits(dtype)
        _say(
            f"Measured limits in {dtype}: {limits.flops / 1e12:.3g} TFLOP/s, "
            f"{limits.bandwidth / 1e9:.0f} GB/s"
        )

        _say("\nFused kernels, against the reference:")
        for query_heads, kv_heads, head_dim, options in ATTENTION_LAYERS:
            heads = selection.Heads(query_heads, kv_heads, head_dim, dtype.name, options)
            results.append(_check_kernels(heads))

        _say(
            f"\n{trials.STEPS} steps on a random model of {size.weight_count / 1e6:.0f}M weights, "
            "against plain float32:"
        )
        tolerance = trials.TOLERANCE[dtype.name]
        results.append(_check_trial("SFT", trials.sft, folder, size, limits, tolerance))
        results.append(_check_trial("GRPO", trials.grpo, folder, size, limits, tolerance))

    verdict = "Everything passed" if all(results) else "Something FAILED"
    _say(f"\n{verdict}, in {time.perf_counter() - began:.0f} s.")
    return all(results)


def _check_kernels(heads: selection.Heads) -> bool:
    """Compares each kernel that the device offers for these heads with the reference."""
    device = jax.local_devices()[0]
    results = []
    for kernel in sorted(selection.offered(heads, device)):
        verdict = selection.compare(kernel, heads, device)
        _report(verdict.passed, f"{kernel}, {heads}: {verdict.finding}")
        results.append(verdict.passed)
    if not results:
        _say(f"  none    {heads}: the reference is used")
    return all(results)


def _check_trial(
    name: str,
    trial: Trial,
    folder: Path,
    size: trials.Size,
    limits: machine.Limits,
    tolerance: float,
) -> bool:
    """Runs a trial, and returns whether all of its errors are within the tolerance."""
    try:
        outcome = trial(folder, size, limits)
    except Exception as error:  # The report is most wanted when something is broken.
        _report(False, f"{name}: {type(error).__name__}: {error}")
        return False
    findings = [f"{quantity} off by {error:.1e}" for quantity, error in outcome.errors.items()]
    passed = all(error <= tolerance for error in outcome.errors.values())
    _report(passed, f"{name}: {', '.join(findings)}; {outcome.speed}")
    return passed


def _report(passed: bool, text: str) -> None:
    status = "ok" if passed else "FAILED"
    _say(f"  {status:8}{text}")


def _say(text: str) -> None:
    """Prints a line, on the first host only."""
    if hosts.is_first():
        print(text, flush=True)
