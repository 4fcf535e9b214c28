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
    # XLA would merge products that share an input, and for that copy their weights each time.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # cuBLAS is about as fast as XLA's own products, which take seconds each to tune.
    "xla_gpu_enable_triton_gemm": False,
    # Tuning gained nothing on an H100. It takes memory that a full device lacks, and a dry run
    # can't do it.
    "xla_gpu_autotune_level": 0,
}
# A full GPU's allocator waits ten seconds before it gives up, and the error shows only once a
# result is awaited. So a slow launch is awaited at once, or each launch after it would wait too.
SLOW_LAUNCH_SECONDS = 5

_is_tracing = contextvars.ContextVar("is tracing", default=False)


def gpu_options() -> dict[str, int]:
    """Returns those of `GPU_OPTIONS` that the user has not set."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in GPU_OPTIONS.items() if name not in flags}


def program(
    *,
    static: tuple[str, ...] = (),
    donate: tuple[str, ...] = (),
    holds: str = "activations",
    stand_in: Callable[..., simulation.StandIn] | None = None,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a function as `jax.jit` does, in a way that a dry run can follow.

    Call the result with positional arguments, inside `sharding.using`. Called from another
    program, it becomes a part of that one.

    Args:
        static: The names of the arguments that are compiled in.
        donate: The names of the arguments whose memory the results may take.
        holds: The heading under which a dry run reports the memory of the results.
        stand_in: A function of the same arguments, for a program whose course depends on the
            data. It says what a dry run is to assume.
    """

    def decorate(fn: Callable[..., Result]) -> Callable[..., Result]:
        parameter_names = list(inspect.signature(fn).parameters)

        @functools.cache
        def jitted(platform: str) -> Any:
            return jax.jit(
                _inlining_inner_programs(fn),
                static_argnames=static,
                donate_argnames=donate,
                compiler_options=gpu_options() if platform == "gpu" else None,
            )

        @functools.wraps(fn)
        def launch(*arguments: object) -> Result:
            if _is_tracing.get():
                return fn(*arguments)
            platform = sharding.platform()
            if dry_run := simulation.current():
                donated = [arguments[parameter_names.index(name)] for name in donate]
                assumed = stand_in(*arguments) if stand_in else None
                mesh = sharding.current_mesh()
                return dry_run.launch(jitted(platform), arguments, donated, mesh, holds, assumed)
            began = time.monotonic()
            result = jitted(platform)(*arguments)
            if platform == "gpu" and time.monotonic() - began > SLOW_LAUNCH_SECONDS:
                jax.block_until_ready(result)
            if platform == "cpu" and jax.sharding.get_abstract_mesh().size > 1:
                # CPU devices share one pool of threads. Launches that wait in a full queue can
                # take all of it, and starve a collective.
                jax.block_until_ready(result)
            return result

        return launch

    return decorate


def nestable_program(
    *, static: tuple[str, ...] = ()
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Decorates a function that users may call inside their own `jax.jit` or `jax.grad`.

    It has no compiler options, which JAX allows only on the outermost program.
    """
    return lambda fn: jax.jit(_inlining_inner_programs(fn), static_argnames=static)


def _inlining_inner_programs(fn: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(fn)
    def traced(*arguments: object) -> Result:
        token = _is_tracing.set(True)
        try:
            return fn(*arguments)
        finally:
            _is_tracing.reset(token)

    return traced
