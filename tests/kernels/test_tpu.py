"""The TPU kernels, interpreted, traced and lowered. None of this runs on a TPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh

import tunix_like as tl
from tests import lowering, tiny
from tests.kernels.test_attention import assert_same_with_gradients, by_the_formula, normal
from tunix_like.generate import capacity
from tunix_like.kernels import remat, tpu
from tunix_like.kernels.attention_options import AttentionOptions
from tunix_like.kernels.cached_attention import MOST_FUSED_QUERIES, plain_cached

OPTIONS = AttentionOptions(128**-0.5)
V5E_VMEM_BYTES = 16 * 2**20


def equations(jaxpr, primitive):
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, primitive)


def kernels(fn, *inputs):
    """The body of each Pallas kernel that `fn` calls."""
    return [
        call.params["jaxpr"] for call in equations(jax.make_jaxpr(fn)(*inputs).jaxpr, "pallas_call")
    ]


def causal_gradient(*qkv, wrap=lambda fn: fn):
    attend = wrap(functools.partial(tpu.causal, options=OPTIONS))
    return jax.grad(lambda *qkv: attend(*qkv).sum().astype(jnp.float32), (0, 1, 2))(*qkv)


def sequences(width, head=128, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct((1, width, 2, head), dtype)] * 3


def decoding(heads, queries, size, head, dtype):
    cache = jax.ShapeDtypeStruct((2, heads, size, head), dtype)
    return (
        jax.ShapeDtypeStruct((2, heads, queries, head), dtype),
        cache,
        cache,
        jax.ShapeDtypeStruct((2,), jnp.int32),
    )


def buffered_bytes(kernel):
    """Two copies of each of the kernel's blocks, padded to whole lanes."""
    blocks = [variable.aval for variable in kernel.invars if variable.aval.ndim > 1]
    return 2 * sum(
        math.prod(x.shape[:-1]) * max(x.shape[-1], 128) * x.dtype.itemsize for x in blocks
    )


def lower_for_a_tpu(fn, *inputs):
    mesh = AbstractMesh((1,), ("data",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn).trace(*inputs).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("width", "block"),
    [
        (32, 128),
        (256, 256),
        (384, 384),
        (512, 512),
        (640, 384),
        (896, 512),
        (1152, 384),
        (4096, 512),
    ],
)
def test_splash_keeps_large_blocks_at_any_width(width, block):
    (kernel,) = kernels(functools.partial(tpu.causal, options=OPTIONS), *sequences(width))
    scores = next(equations(kernel, "dot_general")).outvars[0].aval
    assert scores.shape == (block, block)


@pytest.mark.parametrize(
    "options", [AttentionOptions(0.3), AttentionOptions(0.3, window=200, soft_cap=2.0)], ids=str
)
@pytest.mark.parametrize("width", [640, 896])
def test_a_width_that_is_padded_to_its_blocks_matches_the_formula(width, options):
    inputs = normal((1, width, 2, 8), (1, width, 1, 8), (1, width, 1, 8))
    splash = functools.partial(tpu.causal, options=options, interpret=True)
    assert_same_with_gradients(
        splash, functools.partial(by_the_formula, options=options), inputs, 2e-5
    )


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_splash_multiplies_float32_in_full_in_both_passes_and_is_not_recomputed(dtype):
    gradient = functools.partial(causal_gradient, wrap=remat.recompute_cheap_parts)
    found = kernels(gradient, *sequences(384, dtype=dtype))
    for kernel in found:
        precisions = {product.params["precision"] for product in equations(kernel, "dot_general")}
        assert precisions == {(jax.lax.Precision.HIGHEST,) * 2 if dtype == jnp.float32 else None}
    lowered = lower_for_a_tpu(gradient, *sequences(384, dtype=dtype))
    assert len(found) >= lowered.count("@tpu_custom_call") == 3  # forward, dq and dkv


def test_the_scale_is_not_rounded_to_bfloat16():
    # The scores are 0 and 128 * 1.75 * scale - 225, where a scale rounded to 1 would give -1.
    q = jnp.full((1, 2, 1, 129), 1.75, jnp.bfloat16).at[..., 128].set(1)
    k = jnp.zeros_like(q).at[:, 1].set(1).at[:, 1, :, 128].set(-225)
    v = jnp.zeros_like(q).at[:, 1].set(1)
    out = tpu.causal(q, k, v, AttentionOptions(1.0035), interpret=True)
    assert float(out[0, 1, 0, 0]) == pytest.approx(0.5, abs=0.01)


def test_training_and_decoding_round_their_queries_alike():
    q, k, v = normal(*[(1, 128, 2, 128)] * 3, dtype=jnp.bfloat16)
    q = 16 * q  # large scores magnify a difference in rounding
    trained = tpu.causal(q, k, v, OPTIONS, interpret=True)[:, -1:]
    q, k, v = (x.swapaxes(1, 2) for x in (q[:, -1:], k, v))
    decoded, _ = tpu.cached(q, k, v, jnp.array([128]), OPTIONS, interpret=True)
    np.testing.assert_allclose(np.float32(trained.swapaxes(1, 2)), decoded, rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("head", [64, 128, 256, 512])
def test_the_kernels_blocks_leave_room_in_a_v5es_vmem(head, dtype):
    for kernel in kernels(causal_gradient, *sequences(1024, head, dtype)):
        assert buffered_bytes(kernel) <= 0.75 * V5E_VMEM_BYTES
    for heads, queries, size in [(16, MOST_FUSED_QUERIES, 4096), (64, 1, 4096), (7, 128, 8000)]:
        (kernel,) = kernels(
            functools.partial(tpu.cached, options=OPTIONS),
            *decoding(heads, queries, size, head, dtype),
        )
        assert buffered_bytes(kernel) <= V5E_VMEM_BYTES / 2


def test_an_ordinary_decode_step_reads_all_of_its_heads_at_once():
    (kernel,) = kernels(
        functools.partial(tpu.cached, options=OPTIONS), *decoding(8, 2, 1024, 128, jnp.bfloat16)
    )
    assert kernel.invars[2].aval.shape == (8, 256, 128)


@pytest.mark.smoke
@pytest.mark.parametrize(("heads", "queries", "size"), [(16, 256, 512), (2, 3, 608), (2, 3, 96)])
def test_decoding_matches_the_plain_kernel_in_groups_of_heads_and_at_any_cache_size(
    heads, queries, size
):
    inputs = (
        *normal((2, heads, queries, 8), (2, heads, size, 8), (2, heads, size, 8)),
        jnp.array([size, 70]),
    )
    got = tpu.cached(*inputs, OPTIONS, interpret=True)
    for ours, expected in zip(got, plain_cached(*inputs, None, OPTIONS), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    shapes = decoding(heads, queries, size, 128, jnp.bfloat16)
    assert "tpu_custom_call" in lower_for_a_tpu(
        functools.partial(tpu.cached, options=OPTIONS), *shapes
    )


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite"])
def test_qwen3_8b_lowers_sharded_for_a_tpu_with_its_kernels(shared, kind):
    model = lowering.abstract_model(shared / "hf/Qwen3-8B", kind, {"fsdp": 4, "tp": 2})
    training, sampling = lowering.training_step(model), lowering.sampling_step(model)
    assert (
        all(f"splash_mha_{part}" in training for part in ("fwd", "dq", "dkv"))
        and "tpu_custom_call" in training
    )
    assert "splash_mha_fwd" in sampling and 'kernel_name = "cached_attention"' in sampling


@pytest.mark.smoke
def test_a_model_without_kernels_lowers_without_them(folder):
    model = lowering.abstract_model(
        folder, "TPU v6 lite", {"fsdp": 4, "tp": 2}, kernels=frozenset()
    )
    assert "tpu_custom_call" not in lowering.training_step(model) + lowering.sampling_step(model)


def test_the_cache_of_narrow_heads_is_planned_with_its_padding():
    def planned(head_dim):
        model = lowering.abstract_model(
            tiny.folder(head_dim=head_dim), "TPU v5 lite", tiny.ONE_DEVICE
        )
        sizes = capacity.choose(model, [(256, 8)] * 4, tl.RolloutConfig(), 2**33)
        return capacity.SamplingFootprint(model).cache_bytes(sizes)

    layers, kv_heads, rows_and_slots, width, lanes = 2, 2, 4 + 32, 256, 128
    assert planned(64) == planned(128) == layers * 2 * kv_heads * rows_and_slots * width * lanes * 2


def test_a_decoded_token_is_written_with_every_axis_indexed_but_the_last(folder):
    text = lowering.sampling_step(lowering.abstract_model(folder, "TPU v5 lite", tiny.ONE_DEVICE))
    assert (
        "inserted_window_dims = [0, 1, 2]" in text and "inserted_window_dims = [0, 2]" not in text
    )
