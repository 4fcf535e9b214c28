import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tunix_like.kernels import attention, cached_attention, cudnn

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def normal(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def assert_same_with_gradients(got, expected, inputs, tolerance):
    (y, pull), (true_y, true_pull) = jax.vjp(jax.jit(got), *inputs), jax.vjp(jax.jit(expected), *inputs)
    (dy,) = normal(y.shape, dtype=y.dtype)
    for a, b in zip((y, *pull(dy)), (true_y, *true_pull(dy)), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [32, 192, 352, 1536])
def test_plain_attention_matches_jax(width):
    inputs = normal((2, width, 4, 8), (2, width, 2, 8), (2, width, 2, 8))
    with jax.default_matmul_precision("highest"):
        assert_same_with_gradients(
            lambda *qkv: attention.plain_causal(*qkv, 0.3),
            lambda *qkv: jax.nn.dot_product_attention(*qkv, scale=0.3, is_causal=True),
            inputs,
            2e-5,
        )


def test_plain_attention_needs_memory_linear_in_the_length():
    def scratch(width):
        x = jax.ShapeDtypeStruct((1, width, 1, 8), jnp.float32)
        grad = jax.grad(lambda *qkv: attention.plain_causal(*qkv, 1.0).sum(), (0, 1, 2))
        return jax.jit(grad).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 5 * scratch(4096)


@pytest.mark.parametrize("size", [16, 384])
def test_two_merged_caches_equal_one(size):
    q, k, v = normal((3, 2, 4, 8), (3, 2, 2 * size, 8), (3, 2, 2 * size, 8))
    filled = jnp.array([1, size // 2, 0])
    first = cached_attention.plain_cached(q, k[:, :, :size], v[:, :, :size], jnp.full(3, size), 0.3)
    second = cached_attention.plain_cached(q, k[:, :, size:], v[:, :, size:], filled, 0.3)
    with jax.default_matmul_precision("highest"):
        whole = jax.nn.dot_product_attention(
            q, k.swapaxes(1, 2), v.swapaxes(1, 2), scale=0.3, key_value_seq_lengths=size + filled
        )
    np.testing.assert_allclose(cached_attention.merge(first, second)[0], whole, atol=1e-5)


def test_blocks_past_the_filled_part_are_not_read():
    q, k, v = normal((1, 1, 2, 8), (1, 1, 512, 8), (1, 1, 512, 8))
    poisoned = v.at[:, :, cached_attention.KEY_BLOCK :].set(jnp.nan)
    assert np.isfinite(cached_attention.plain_cached(q, k, poisoned, jnp.array([100]), 1.0)[0]).all()


@needs_gpu
def test_cudnn_causal_attention_matches_the_plain_one():
    inputs = normal((2, 256, 4, 64), (2, 256, 2, 64), (2, 256, 2, 64), dtype=jnp.bfloat16)
    assert_same_with_gradients(
        lambda *x: cudnn.causal(*x, 0.125), lambda *x: attention.plain_causal(*x, 0.125), inputs, 5e-2
    )


@needs_gpu
@pytest.mark.parametrize("queries", [1, 8])
def test_cudnn_cached_attention_matches_the_plain_one(queries):
    inputs = *normal((3, queries, 4, 64), (3, 2, 256, 64), (3, 2, 256, 64), dtype=jnp.bfloat16), jnp.array([1, 77, 256])
    for got, expected in zip(cudnn.cached(*inputs, 0.125), cached_attention.plain_cached(*inputs, 0.125), strict=True):
        np.testing.assert_allclose(np.float32(got), expected, atol=2e-2)
