"""Chooses the attention kernels for a device, and checks each against the reference before use."""

import contextlib
import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from tunix_like.devices import arrays, chips, compilation_cache, cudnn_calls, sharding
from tunix_like.devices.programs import program
from tunix_like.kernels import cudnn
from tunix_like.kernels.attention import causal_attention
from tunix_like.kernels.attention_options import AttentionOptions, Kernel
from tunix_like.kernels.cached_attention import cached_attention
from tunix_like.kernels.tree_attention import Forest, tree_attention

# The error allowed in each vector of an output, as a share of the vector's norm. On an H100,
# rounding to bfloat16 gave up to a third of what is allowed.
TOLERANCE = {"float32": 1e-3, "float16": 3e-3, "bfloat16": 2e-2}
GRADIENT_TOLERANCE_FACTOR = 3

# The test input spans several of every kernel's blocks, and its window ends inside one.
TEST_LENGTH = 384
TEST_WINDOW = 160
TEST_CACHE_SIZE = 1024
TEST_FILLED = (1, 2, 63, 129, 256, 257, 700, TEST_CACHE_SIZE)
# A sample's own cache gets one query, and a prompt's cache gets one from each of its samples.
TEST_QUERY_COUNTS = (1, 2, 8, 24)


@dataclass(frozen=True)
class Heads:
    """The properties of an attention layer on which the choice of kernels and their check depend.

    Attributes:
        queries: The number of query heads.
        keys: The number of key-value heads.
        dim: The head size.
        dtype: The name of the compute dtype.
        options: The layer's scale, sliding window and soft cap.
    """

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
    """The result of checking a kernel. `finding` says, for the user, what was measured."""

    passed: bool
    finding: str


def offered(heads: Heads, device: jax.Device) -> frozenset[Kernel]:
    """Returns the kernels that the device has for such a layer."""
    if device.platform == "cpu":
        return frozenset({Kernel.TREE})
    if device.platform == "tpu":
        return frozenset({Kernel.SPLASH, Kernel.PALLAS_DECODE})
    capability = chips.compute_capability(device)
    if cudnn.supports(capability, heads.dim, jnp.dtype(heads.dtype), heads.options):
        return frozenset({Kernel.CUDNN_CAUSAL, Kernel.CUDNN_DECODE})
    return frozenset()


def verify(kernel: Kernel, heads: Heads, device: jax.Device) -> Verdict:
    """Runs `compare`, unless the kernel has passed before with this device and this software."""
    options = heads.options
    identity = (kernel.name, str(heads), options.scale, options.soft_cap, _software(device))
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    pass_marker = compilation_cache.cache_folder() / "kernels" / digest
    if pass_marker.is_file():
        return Verdict(True, "passed earlier")

    verdict = compare(kernel, heads, device)
    if verdict.passed:
        with contextlib.suppress(OSError):  # without a cache, the check is only repeated
            pass_marker.parent.mkdir(parents=True, exist_ok=True)
            pass_marker.touch()
    return verdict


@functools.cache
def _software(device: jax.Device) -> tuple[object, ...]:
    """Identifies the kind of device, its libraries and the source code of our kernels."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(cudnn_calls.__file__)]
    source_digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    cudnn_version = cudnn_calls.version() if device.platform == "gpu" else None
    return (
        device.device_kind,
        device.client.platform_version,
        metadata.version("jaxlib"),
        cudnn_version,
        source_digest,
    )


def compare(kernel: Kernel, heads: Heads, device: jax.Device) -> Verdict:
    """Runs a kernel on the device, and compares its results with the reference's in float32."""
    window = heads.options.window
    if window is not None:
        window = min(window, TEST_WINDOW)
    reference_options = dataclasses.replace(heads.options, window=window, kernels=frozenset())
    kernel_options = dataclasses.replace(reference_options, kernels=frozenset({kernel}))
    is_decode_kernel = kernel in (Kernel.CUDNN_DECODE, Kernel.PALLAS_DECODE)
    run = _run_decoding if is_decode_kernel else _run_training

    mesh = Mesh(np.reshape([device], [1] * len(sharding.MESH_AXES)), sharding.MESH_AXES)
    with sharding.using(mesh):
        expected = run(_RandomInputs(heads, jnp.float32, mesh), reference_options)
        try:
            actual = run(_RandomInputs(heads, jnp.dtype(heads.dtype), mesh), kernel_options)
        except Exception as error:  # whatever a compiler, a driver or a new JAX may raise
            reason = str(error).strip().partition("\n")[0][:200]
            return Verdict(False, f"it could not run: {type(error).__name__}: {reason}")

    errors = {name: _worst_relative_error(actual[name], expected[name]) for name in expected}
    worst = max(errors, key=lambda name: errors[name] / _tolerance(name, heads.dtype))
    passed = errors[worst] <= _tolerance(worst, heads.dtype)
    return Verdict(passed, f"{worst} differ from the reference by {errors[worst]:.1e}")


def _tolerance(result_name: str, dtype: str) -> float:
    if "gradients" in result_name:
        return GRADIENT_TOLERANCE_FACTOR * TOLERANCE[dtype]
    return TOLERANCE[dtype]


def _worst_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest error of any head at any position. A mean would hide a rare fault."""
    norms = np.linalg.norm(expected, axis=-1)
    errors = np.linalg.norm(actual.astype(np.float32) - expected, axis=-1) / (norms + norms.mean())
    return float(np.nan_to_num(errors, nan=np.inf).max())


class _RandomInputs:
    """Draws test inputs from a fixed seed. Each array has the head size as a further last axis.

    The values are first rounded to the layer's dtype, so that the reference in float32 gets the
    same numbers as the kernel.
    """

    def __init__(self, heads: Heads, dtype: DTypeLike, mesh: Mesh) -> None:
        self.heads = heads
        self.mesh = mesh
        self._dtype = dtype
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, stddev: float = 1.0) -> jax.Array:
        values = stddev * self._rng.standard_normal((*shape, self.heads.dim), np.float32)
        rounded = values.astype(jnp.dtype(self.heads.dtype))
        return arrays.put(rounded.astype(self._dtype), self.mesh)

    def queries(self, batch: int, count: int) -> jax.Array:
        """Draws queries whose scores have a standard deviation of 1, whatever the layer's scale."""
        stddev = 1 / (self.heads.options.scale * self.heads.dim**0.5)
        return self.normal(batch, count, self.heads.queries, stddev=stddev)


def _run_training(inputs: _RandomInputs, options: AttentionOptions) -> dict[str, np.ndarray]:
    """Returns the outputs and gradients of causal attention, by their names in a verdict."""
    batch = 2
    q = inputs.queries(batch, TEST_LENGTH)
    k = inputs.normal(batch, TEST_LENGTH, inputs.heads.keys)
    v = inputs.normal(batch, TEST_LENGTH, inputs.heads.keys)
    out_grad = inputs.normal(batch, TEST_LENGTH, inputs.heads.queries)
    return arrays.fetch(_outputs_and_gradients(options, q, k, v, out_grad))


@program(static=("options",))
def _outputs_and_gradients(
    options: AttentionOptions, q: jax.Array, k: jax.Array, v: jax.Array, out_grad: jax.Array
) -> dict[str, jax.Array]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if Kernel.TREE not in options.kernels:
            return causal_attention(q, k, v, options)
        # Each sequence is a tree without branches.
        batch, length = q.shape[:2]
        index = jnp.arange(batch * length)
        forest = Forest(positions=index % length, ends=(index // length + 1) * length)
        q_flat, k_flat, v_flat = (x.reshape(batch * length, *x.shape[2:]) for x in (q, k, v))
        return tree_attention(q_flat, k_flat, v_flat, forest, options).reshape(q.shape)

    out, pullback = jax.vjp(attend, q, k, v)
    dq, dk, dv = pullback(out_grad)
    return {"outputs": out, "query gradients": dq, "key gradients": dk, "value gradients": dv}


def _run_decoding(inputs: _RandomInputs, options: AttentionOptions) -> dict[str, np.ndarray]:
    """Returns the results of attention to partly filled caches, by their names in a verdict."""
    batch = len(TEST_FILLED)
    queries = [inputs.queries(batch, count) for count in TEST_QUERY_COUNTS]
    k = inputs.normal(batch, inputs.heads.keys, TEST_CACHE_SIZE)
    v = inputs.normal(batch, inputs.heads.keys, TEST_CACHE_SIZE)
    filled = arrays.put(np.array(TEST_FILLED, np.int32), inputs.mesh)
    return arrays.fetch(_cached_outputs(options, queries, k, v, filled))


@program(static=("options",))
def _cached_outputs(
    options: AttentionOptions,
    queries: list[jax.Array],
    k: jax.Array,
    v: jax.Array,
    filled: jax.Array,
) -> dict[str, jax.Array]:
    results = [cached_attention(q, k, v, filled, None, options) for q in queries]
    outputs, log_sums = zip(*results, strict=True)
    # Two caches are merged in proportion to the softmax's sums, so it is the sums, and not their
    # logarithms, that must be close.
    mean_weights = jnp.exp(jnp.concatenate(log_sums, 1)) / filled[:, None, None]
    return {"outputs": jnp.concatenate(outputs, 1), "softmax sums": mean_weights[..., None]}
