"""Runs each test of the machine, and prints a line for it. It uses no network."""

import tempfile
import time
from pathlib import Path

import jax

from tunix_like.devices import hosts, sharding, startup
from tunix_like.diagnostics import machine, random_model, trials
from tunix_like.kernels import selection
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.models.hf.load import build

# The attention of Qwen3, of SmolLM2, and of the windowed layers of Gemma 3 and of Gemma 2.
HEADS = [
    (16, 8, 128, AttentionOptions(128**-0.5)),
    (9, 3, 64, AttentionOptions(64**-0.5)),
    (4, 1, 256, AttentionOptions(256**-0.5, window=512)),
    (8, 4, 256, AttentionOptions(256**-0.5, window=4096, soft_cap=50.0)),
]


def check() -> bool:
    """Returns whether every test passed."""
    began = time.perf_counter()
    startup.prepare()
    for line in machine.describe():
        _say(line)
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = Path(scratch, "model"), trials.size_for_this_machine()
        random_model.write(folder, size.config)
        dtype = build(folder, sharding.make_mesh()).compute_dtype
        limits = machine.measure_limits(dtype)
        _say(
            f"Measured limits in {dtype}: {limits.flops / 1e12:.3g} TFLOP/s, {limits.bandwidth / 1e9:.0f} GB/s"
        )
        _say("\nFused kernels, against the reference:")
        results = [
            _check_kernels(selection.Heads(queries, keys, dim, dtype.name, options))
            for queries, keys, dim, options in HEADS
        ]
        _say(
            f"\n{trials.STEPS} steps on a random model of {size.weights / 1e6:.0f}M weights, against plain float32:"
        )
        for name, trial in {"SFT": trials.sft, "GRPO": trials.grpo}.items():
            try:
                outcome = trial(folder, size, limits)
            except Exception as error:  # the report is most wanted when something is broken
                results.append(_report(False, f"{name}: {type(error).__name__}: {error}"))
                continue
            errors = ", ".join(
                f"{quantity} off by {error:.1e}" for quantity, error in outcome.errors.items()
            )
            is_close = all(
                error <= trials.TOLERANCE[dtype.name] for error in outcome.errors.values()
            )
            results.append(_report(is_close, f"{name}: {errors}; {outcome.speed}"))
    verdict = "Everything passed" if all(results) else "Something FAILED"
    _say(f"\n{verdict}, in {time.perf_counter() - began:.0f} s.")
    return all(results)


def _check_kernels(heads: selection.Heads) -> bool:
    device, results = jax.local_devices()[0], []
    for kernel in sorted(selection.offered(heads, device)):
        verdict = selection.compare(kernel, heads, device)
        results.append(_report(verdict.passed, f"{kernel}, {heads}: {verdict.finding}"))
    if not results:
        _say(f"  none    {heads}: the reference is used")
    return all(results)


def _report(passed: bool, text: str) -> bool:
    _say(f"  {'ok' if passed else 'FAILED':8}{text}")
    return passed


def _say(text: str) -> None:
    if hosts.is_first():
        print(text, flush=True)
