import jax
import jax.numpy as jnp
import numpy as np

from tunix_like.kernels.head import token_log_probs
from tunix_like.kernels.matmul import einsum_float32


def test_log_probs_entropy_and_their_gradients_match_the_plain_formulas():
    rng = np.random.default_rng(0)
    logits, targets = (
        jnp.asarray(5 * rng.standard_normal((6, 50)), jnp.float32),
        jnp.asarray(rng.integers(50, size=6)),
    )
    grads = tuple(jnp.asarray(rng.standard_normal((2, 6)), jnp.float32))

    def plain(logits):
        log_probs = jax.nn.log_softmax(logits / 0.7)
        return log_probs[jnp.arange(6), targets], -(jnp.exp(log_probs) * log_probs).sum(-1)

    (got, pull), (expected, true_pull) = (
        jax.vjp(lambda x: token_log_probs(x, targets, 0.7, True), logits),
        jax.vjp(plain, logits),
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)
    np.testing.assert_allclose(pull(grads), true_pull(grads), atol=1e-5)


def test_the_gradient_of_float32_logits_multiplies_in_bfloat16():
    x = jnp.ones((4, 4), jnp.bfloat16)
    assert einsum_float32("td,vd->tv", x, x).dtype == jnp.float32
    program = (
        jax.jit(jax.grad(lambda a, b: einsum_float32("td,vd->tv", a, b).sum(), (0, 1)))
        .lower(x, x)
        .as_text()
    )
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == 2 and not any("f32" in line for line in products)
