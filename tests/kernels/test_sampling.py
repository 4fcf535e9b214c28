import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from tunix_like.kernels.sampling import Sampling, sample


def draw(logits, count, temperature=1.0, top_k=0, top_p=0.0, token_count=10**6, uniform=None):
    uniform = (
        np.random.default_rng(0).random((count, 2), np.float32) if uniform is None else uniform
    )
    settings = Sampling(jnp.float32(temperature), jnp.int32(top_k), jnp.float32(top_p), token_count)
    return jax.device_get(
        jax.jit(sample)(jnp.tile(jnp.asarray(logits, jnp.float32), (count, 1)), uniform, settings)
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 0), (0.7, 0, 1), (1, 20, 0), (1, 0, 0.6), (2, 50, 0.8), (1, 999, 0)],
)
def test_tokens_follow_the_distribution(temperature, top_k, top_p):
    logits, count = np.random.default_rng(1).standard_normal(300) * 0.7, 40_000
    order = np.argsort(-logits)[: top_k or None]
    kept = scipy.special.softmax(logits[order] / temperature)
    kept = kept[np.cumsum(kept) - kept < (top_p or 1)]
    tokens, log_probs = draw(logits, count, temperature, top_k, top_p)
    seen = np.bincount(tokens, minlength=300)[order[: len(kept)]]
    assert seen.sum() == count
    assert scipy.stats.chisquare(seen, count * kept / kept.sum()).pvalue > 1e-3
    np.testing.assert_allclose(
        log_probs, scipy.special.log_softmax(logits / temperature)[tokens], atol=1e-5
    )


def test_log_probs_are_at_the_temperature():
    tokens, log_probs = draw([2, 0], 8, temperature=0.5)
    assert log_probs[tokens == 0][0] == pytest.approx(-0.0181, abs=1e-4)


def test_temperature_zero_is_greedy():
    assert set(draw([0, 0.1, 0], 64, temperature=0)[0]) == {1}


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 1}, {"top_p": 0.5}])
def test_an_id_without_a_token_is_never_sampled(options):
    extremes = np.array([[0, 0], [1 - 2**-24, 1 - 2**-24], [0, 1 - 2**-24]], np.float32)
    assert (
        draw([0] * 130 + [50] * 170, 3, token_count=130, uniform=extremes, **options)[0].max() < 130
    )
