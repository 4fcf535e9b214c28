import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tunix_like.devices import sharding
from tunix_like.kernels import attention, cudnn, tpu
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.kernels.cached_attention import KEY_BLOCK, cached_attention, merge, plain_cached
from tunix_like.kernels.tree_attention import Forest, tree_attention

needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def normal(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def assert_same_with_gradients(got, expected, inputs, tolerance):
    (y, pull), (true_y, true_pull) = (
        jax.vjp(jax.jit(got), *inputs),
        jax.vjp(jax.jit(expected), *inputs),
    )
    (dy,) = normal(y.shape, dtype=y.dtype)
    for a, b in zip((y, *pull(dy)), (true_y, *true_pull(dy)), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=tolerance, rtol=tolerance)


ATTENTION_VARIANTS = [
    AttentionOptions(0.3),
    AttentionOptions(0.3, window=50),
    AttentionOptions(0.3, soft_cap=2.0),
]


def by_the_formula(q, k, v, options):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = options.scale * jnp.einsum("btnh,bsnh->bnts", q, k, precision="highest")
    scores = options.soft_cap * jnp.tanh(scores / options.soft_cap) if options.soft_cap else scores
    visible = np.tri(q.shape[1]) - np.tri(q.shape[1], k=-(options.window or q.shape[1]))
    return jnp.einsum(
        "bnts,bsnh->btnh", jax.nn.softmax(scores, where=visible > 0), v, precision="highest"
    )


@pytest.mark.parametrize("options", ATTENTION_VARIANTS, ids=str)
@pytest.mark.parametrize(
    ("kernel", "width"),
    [
        *((attention.plain_causal, width) for width in (32, 192, 352, 1536)),
        (functools.partial(tpu.causal, interpret=True), 300),
    ],
)
def test_causal_kernels_match_the_formula(kernel, width, options):
    inputs = normal((2, width, 4, 8), (2, width, 2, 8), (2, width, 2, 8))
    assert_same_with_gradients(
        lambda *x: kernel(*x, options), lambda *x: by_the_formula(*x, options), inputs, 2e-5
    )


def test_plain_attention_needs_memory_linear_in_the_length():
    def scratch(width):
        x = jax.ShapeDtypeStruct((1, width, 1, 8), jnp.float32)
        grad = jax.grad(
            lambda *qkv: attention.plain_causal(*qkv, AttentionOptions(1.0)).sum(), (0, 1, 2)
        )
        return jax.jit(grad).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 5 * scratch(4096)


@pytest.mark.parametrize("size", [16, 384])
def test_two_merged_caches_equal_one(size):
    q, k, v = normal((3, 2, 4, 8), (3, 2, 2 * size, 8), (3, 2, 2 * size, 8))
    filled = jnp.array([1, size // 2, 0])
    first = cached_attention(
        q, k[:, :, :size], v[:, :, :size], jnp.full(3, size), None, AttentionOptions(0.3)
    )
    second = cached_attention(
        q, k[:, :, size:], v[:, :, size:], filled, None, AttentionOptions(0.3)
    )
    with jax.default_matmul_precision("highest"):
        whole = jax.nn.dot_product_attention(
            q, k.swapaxes(1, 2), v.swapaxes(1, 2), scale=0.3, key_value_seq_lengths=size + filled
        )
    np.testing.assert_allclose(merge(first, second)[0], whole, atol=1e-5)


@pytest.mark.parametrize(("queries", "size"), [(2, 384), (2, 48), (16, 256)])
def test_the_way_that_a_gpu_reads_a_cache_without_cudnn_gives_the_same_result(
    monkeypatch, queries, size
):
    q, k, v = normal((3, 2, queries, 8), (3, 2, size, 8), (3, 2, size, 8))
    filled = jnp.array([1, size // 2 + 1, size - 7])
    scores = 0.3 * jnp.einsum("bkth,bksh->bkts", q, k, precision="highest")
    scores = jnp.where(jnp.arange(size) < filled[:, None, None, None], scores, -jnp.inf)
    monkeypatch.setattr(sharding, "platform", lambda: "gpu")
    monkeypatch.setattr("tunix_like.kernels.cached_attention.LOOP_SECONDS", 0)
    out, lse = jax.jit(lambda *inputs: plain_cached(*inputs, None, AttentionOptions(0.3)))(
        q, k, v, filled
    )
    expected = jnp.einsum("bkts,bksh->bkth", jax.nn.softmax(scores), v, precision="highest")
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_allclose(lse, jax.nn.logsumexp(scores, -1), atol=1e-5)


@pytest.mark.skipif(
    jax.default_backend() == "gpu", reason="a GPU reads a cache this small in one block"
)
def test_blocks_past_the_filled_part_are_not_read():
    q, k, v = normal((1, 1, 2, 8), (1, 1, 512, 8), (1, 1, 512, 8))
    assert np.isfinite(
        plain_cached(
            q, k, v.at[:, :, KEY_BLOCK:].set(jnp.nan), jnp.array([100]), None, AttentionOptions(1.0)
        )[0]
    ).all()


@pytest.mark.parametrize("options", ATTENTION_VARIANTS[::2], ids=str)
def test_the_tpu_decode_kernel_matches_the_plain_one_and_reads_no_further_than_each_row(options):
    q, k, v = normal((4, 2, 3, 8), (4, 2, 768, 8), (4, 2, 768, 8))
    filled = jnp.array([1, 256, 700, 0])
    got = tpu.cached(q, k, v.at[:2, :, 256:].set(jnp.nan), filled, options, interpret=True)
    for ours, expected in zip(got, plain_cached(q, k, v, filled, None, options), strict=True):
        np.testing.assert_allclose(ours[:3], expected[:3], atol=1e-5)
    assert np.isfinite(got[0]).all() and got[1][3].max() < -1e29


@needs_gpu
@pytest.mark.parametrize("options", ATTENTION_VARIANTS[:2], ids=str)
def test_cudnn_causal_attention_matches_the_plain_one(options):
    inputs = normal((2, 256, 4, 64), (2, 256, 2, 64), (2, 256, 2, 64), dtype=jnp.bfloat16)
    assert_same_with_gradients(
        lambda *x: cudnn.causal(*x, options),
        lambda *x: attention.plain_causal(*x, options),
        inputs,
        1e-1,
    )


@needs_gpu
@pytest.mark.parametrize("queries", [1, 8, 24])
def test_cudnn_cached_attention_matches_the_plain_one(queries):
    inputs = (
        *normal((3, queries, 4, 64), (3, 2, 256, 64), (3, 2, 256, 64), dtype=jnp.bfloat16),
        jnp.array([1, 77, 256]),
    )
    plain = cached_attention(*inputs, None, AttentionOptions(0.125))
    for got, expected in zip(cudnn.cached(*inputs, AttentionOptions(0.125)), plain, strict=True):
        np.testing.assert_allclose(np.float32(got), expected, atol=2e-2)


@pytest.mark.parametrize("options", ATTENTION_VARIANTS, ids=str)
def test_tree_attention_matches_the_formula_on_each_path(options):
    # A prompt of 100 with branches of 90, 1 and 59, then a sequence of 70.
    paths = [np.r_[:190], np.r_[:100, 190], np.r_[:100, 191:250], np.r_[250:320]]
    positions = np.r_[:190, 100, 100:159, :70]
    forest = Forest(positions, np.repeat([250, 190, 191, 250, 320], [100, 90, 1, 59, 70]))

    def path_by_path(q, k, v):
        out = jnp.zeros_like(q)
        for path in paths:
            out = out.at[path].set(
                by_the_formula(q[None, path], k[None, path], v[None, path], options)[0]
            )
        return out

    inputs = normal((320, 4, 8), (320, 2, 8), (320, 2, 8))
    assert_same_with_gradients(
        lambda *x: tree_attention(*x, jax.tree.map(jnp.array, forest), options),
        path_by_path,
        inputs,
        2e-5,
    )
