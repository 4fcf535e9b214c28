"""Chooses the attention kernels for a device, and compares each with the reference before it is used there."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tunix_like.devices import arrays, chips, compilation_cache, cudnn_calls, sharding
from tunix_like.devices.programs import program
from tunix_like.kernels import cudnn
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.attention_options import AttentionOptions, Kernel
from tunix_like.kernels.cached_attention import cached_attention
from tunix_like.kernels.tree_attention import Forest, tree_attention

# The error allowed in each row of an output, as a share of the row's norm. A gradient is allowed three times as much.
# On an H100, rounding to bfloat16 gave up to a third of that.
TOLERANCE = {"float32": 1e-3, "float16": 3e-3, "bfloat16": 2e-2}
# The test input spans several of every kernel's blocks, and its window ends inside one.
WIDTH = 384
WINDOW = 160
CACHE_WIDTH = 1024
FILLED = (1, 2, 63, 129, 256, 257, 700, CACHE_WIDTH)
SAMPLES_OF_A_PROMPT = (2, 8, 24)


@dataclass(frozen=True)
class Heads:
    """All that the kernels' choice and their check depend on in a layer."""

    queries: int
    keys: int
    dim: int
    dtype: str
    options: AttentionOptions

    def __str__(self) -> str:
        window = f", window {self.options.window}" if self.options.window else ""
        return f"{self.queries} heads over {self.keys} of size {self.dim}{window}, in {self.dtype}"


@dataclass(frozen=True)
class Verdict:
    passed: bool
    finding: str


def offered(heads: Heads, device: Any) -> frozenset[Kernel]:
    """The kernels that the device has for such a layer."""
    if device.platform == "cpu":
        return frozenset({Kernel.TREE})
    if device.platform == "tpu":
        return frozenset({Kernel.SPLASH, Kernel.PALLAS_DECODE})
    if cudnn.supports(
        chips.compute_capability(device), heads.dim, jnp.dtype(heads.dtype), heads.options
    ):
        return frozenset({Kernel.CUDNN_CAUSAL, Kernel.CUDNN_DECODE})
    return frozenset()


def verify(kernel: Kernel, heads: Heads, device: Any) -> Verdict:
    """As `compare`, except that a pass is remembered for this device, these libraries and this code."""
    identity = repr(
        (kernel.name, str(heads), heads.options.scale, heads.options.soft_cap, _software(device))
    )
    record = (
        compilation_cache.cache_folder() / "kernels" / hashlib.sha256(identity.encode()).hexdigest()
    )
    if record.is_file():
        return Verdict(True, "passed earlier")
    verdict = compare(kernel, heads, device)
    if verdict.passed:
        with contextlib.suppress(OSError):  # without a cache, the check is only repeated
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return verdict


@functools.cache
def _software(device: Any) -> tuple[Any, ...]:
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(cudnn_calls.__file__)]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    libraries = cudnn_calls.version() if device.platform == "gpu" else None
    return (
        device.device_kind,
        device.client.platform_version,
        metadata.version("jaxlib"),
        libraries,
        code,
    )


def compare(kernel: Kernel, heads: Heads, device: Any) -> Verdict:
    """Runs a kernel on the device, and compares its outputs and gradients with the reference's in float32."""
    window = heads.options.window and min(heads.options.window, WINDOW)
    reference = dataclasses.replace(heads.options, window=window, kernels=frozenset())
    fused = dataclasses.replace(reference, kernels=frozenset({kernel}))
    run = _decode if kernel in (Kernel.CUDNN_DECODE, Kernel.PALLAS_DECODE) else _train
    mesh = Mesh(np.reshape([device], [1] * len(sharding.MESH_AXES)), sharding.MESH_AXES)
    with sharding.using(mesh):
        expected = run(heads, reference, jnp.float32, mesh)
        try:
            found = run(heads, fused, jnp.dtype(heads.dtype), mesh)
        except (
            Exception
        ) as error:  # whatever a compiler, a driver or a new release of JAX may raise
            reason = str(error).strip().partition("\n")[0][:200]
            return Verdict(False, f"it could not run: {type(error).__name__}: {reason}")
    errors = {name: _worst_row_error(found[name], expected[name]) for name in expected}
    allowed = {name: TOLERANCE[heads.dtype] * (3 if "gradients" in name else 1) for name in errors}
    worst = max(errors, key=lambda name: errors[name] / allowed[name])
    return Verdict(
        errors[worst] <= allowed[worst], f"{worst} differ from the reference by {errors[worst]:.1e}"
    )


def _worst_row_error(found: np.ndarray, expected: np.ndarray) -> float:
    """A row is one head at one position, so that a fault in a few of them is not averaged away."""
    norms = np.linalg.norm(expected, axis=-1)
    errors = np.linalg.norm(found.astype(np.float32) - expected, axis=-1) / (norms + norms.mean())
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _inputs(heads: Heads, dtype: Any, mesh: Mesh) -> Callable[..., jax.Array]:
    """Gives a function that draws arrays. Both sides get the same numbers, rounded to the job's type."""
    rng = np.random.default_rng(0)

    def draw(*shape: int, spread: float = 1.0) -> jax.Array:
        values = spread * rng.standard_normal((*shape, heads.dim), np.float32)
        return arrays.put(values.astype(jnp.dtype(heads.dtype)).astype(dtype), mesh)

    return draw


def _query_spread(heads: Heads) -> float:
    """Queries of this spread give scores of spread 1, whatever the layer's scale."""
    return 1 / (heads.options.scale * heads.dim**0.5)


def _train(
    heads: Heads, options: AttentionOptions, dtype: Any, mesh: Mesh
) -> dict[str, np.ndarray]:
    draw = _inputs(heads, dtype, mesh)
    q = draw(2, WIDTH, heads.queries, spread=_query_spread(heads))
    k, v, grad = (
        draw(2, WIDTH, heads.keys),
        draw(2, WIDTH, heads.keys),
        draw(2, WIDTH, heads.queries),
    )
    return arrays.fetch(_outputs_and_gradients(options, q, k, v, grad))


@program(static=("options",))
def _outputs_and_gradients(
    options: AttentionOptions, q: jax.Array, k: jax.Array, v: jax.Array, grad: jax.Array
) -> dict[str, Any]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if Kernel.TREE not in options.kernels:
            return causal_attention(q, k, v, options)
        rows, width = q.shape[:2]
        index = jnp.arange(rows * width)
        forest = Forest(index % width, (index // width + 1) * width)
        q_flat, k_flat, v_flat = (x.reshape(rows * width, *x.shape[2:]) for x in (q, k, v))
        return tree_attention(q_flat, k_flat, v_flat, forest, options).reshape(q.shape)

    out, pull = jax.vjp(attend, q, k, v)
    dq, dk, dv = pull(grad)
    return {"outputs": out, "query gradients": dq, "key gradients": dk, "value gradients": dv}


def _decode(
    heads: Heads, options: AttentionOptions, dtype: Any, mesh: Mesh
) -> dict[str, np.ndarray]:
    """A sample's own cache gets one query, and a prompt's gets one from each of its samples."""
    draw, rows = _inputs(heads, dtype, mesh), len(FILLED)
    queries = [
        draw(rows, count, heads.queries, spread=_query_spread(heads))
        for count in (1, *SAMPLES_OF_A_PROMPT)
    ]
    k, v = draw(rows, heads.keys, CACHE_WIDTH), draw(rows, heads.keys, CACHE_WIDTH)
    return arrays.fetch(
        _cached_outputs(options, queries, k, v, arrays.put(np.array(FILLED, np.int32), mesh))
    )


@program(static=("options",))
def _cached_outputs(
    options: AttentionOptions, queries: list[jax.Array], k: Any, v: Any, filled: jax.Array
) -> dict[str, Any]:
    outputs, sums = zip(
        *(cached_attention(q, k, v, filled, None, options) for q in queries), strict=True
    )
    # Two caches are merged by these sums, so it is the sums and not their logarithms that must be close.
    weights = jnp.exp(jnp.concatenate(sums, 1)) / filled[:, None, None]
    return {"outputs": jnp.concatenate(outputs, 1), "softmax sums": weights[..., None]}
