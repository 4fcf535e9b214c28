"""The one place where programs are compiled and launched. A dry run takes over here."""

import contextvars
import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from tunix_like.devices import sharding, simulation

Result = TypeVar("Result")

# XLA's options for our programs on a GPU. Each gives way to the user's XLA_FLAGS.
GPU_OPTIONS = {
    # XLA would merge products that share an input, and for that copy their weights side by side each time.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # cuBLAS is about as fast as XLA's own products, which take seconds each to tune, and far longer in float32.
    "xla_gpu_enable_triton_gemm": False,
    # Tuning gained nothing on an H100. It takes memory that a full device lacks, and a dry run can't do it.
    "xla_gpu_autotune_level": 0,
}
# A full GPU's allocator waits ten seconds before it gives up, and the error shows only once a result is awaited. So the
# result of a slow launch is awaited at once, or each launch after it would wait as long.
SLOW_LAUNCH_SECONDS = 5

_is_tracing = contextvars.ContextVar("is tracing", default=False)


def gpu_options() -> dict[str, Any]:
    return {
        name: value
        for name, value in GPU_OPTIONS.items()
        if name not in os.environ.get("XLA_FLAGS", "")
    }


def program(
    *,
    static: tuple[str, ...] = (),
    donate: tuple[str, ...] = (),
    holds: str = "activations",
    stand_in: Callable[..., simulation.StandIn] | None = None,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a function as `jax.jit` does. Call the result with positional arguments, inside `sharding.using`.

    Args:
        static: The names of the arguments that are compiled in.
        donate: The names of the arguments whose memory the results may take.
        holds: What a dry run calls the memory of the results.
        stand_in: Given the arguments, it says what a dry run is to assume of a call whose course depends on the data.
    """

    def decorate(fn: Callable[..., Result]) -> Callable[..., Result]:
        names = list(inspect.signature(fn).parameters)

        @functools.wraps(fn)
        def traced(*arguments: Any) -> Result:
            token = _is_tracing.set(True)
            try:
                return fn(*arguments)
            finally:
                _is_tracing.reset(token)

        @functools.cache
        def jitted(platform: str) -> Any:
            options = gpu_options() if platform == "gpu" else None
            return jax.jit(
                traced, static_argnames=static, donate_argnames=donate, compiler_options=options
            )

        @functools.wraps(fn)
        def launch(*arguments: Any) -> Result:
            if _is_tracing.get():  # it becomes a part of the program that calls it
                return fn(*arguments)
            platform = sharding.platform()
            if dry_run := simulation.current():
                donated = [arguments[names.index(name)] for name in donate]
                assumed = stand_in(*arguments) if stand_in else None
                return dry_run.launch(
                    jitted(platform), arguments, donated, sharding.current_mesh(), holds, assumed
                )
            began = time.monotonic()
            result = jitted(platform)(*arguments)
            if platform == "gpu" and time.monotonic() - began > SLOW_LAUNCH_SECONDS:
                jax.block_until_ready(result)
            if platform == "cpu" and jax.sharding.get_abstract_mesh().size > 1:
                # CPU devices share one pool of threads. Launches that wait in a full queue can take all of it, and
                # starve a collective.
                jax.block_until_ready(result)
            return result

        return launch

    return decorate
