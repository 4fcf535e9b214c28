"""The low-rank update of a frozen matrix, as a linear layer, an embedding or a head holds it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from tunix_like.devices import arrays
from tunix_like.kernels import remat
from tunix_like.kernels.matmul import einsum, einsum_float32
from tunix_like.models.dropout import Dropout
from tunix_like.models.variables import Constant

Matrix = Float[Array, "outputs inputs"]
HostMatrix = Float[np.ndarray, "outputs inputs"]

# A row of zeros has this norm, so that its gain is 0 and not NaN.
LEAST_NORM = 1e-12


class LowRank(nnx.Module):
    """Makes a matrix `W` act as `V = W + lora_scale * lora_B @ lora_A`, once it has those two.

    With DoRA (Liu et al. 2024, arXiv:2402.09353), each row of `V` is then scaled to the length in
    `lora_magnitude`. In an embedding, whose outputs are its columns, each column is.
    """

    def __init__(self) -> None:
        self.lora_A: nnx.LoRAParam | None = nnx.data(None)  # [rank, inputs]
        self.lora_B: nnx.LoRAParam | None = nnx.data(None)  # [outputs, rank]
        self.lora_magnitude: nnx.LoRAParam | None = nnx.data(None)
        self.lora_scale = 0.0
        # Only a sampler's copy of the model has this, since its weights don't change.
        self.fixed_gains: Constant | None = nnx.data(None)

    @property
    def is_adapted(self) -> bool:
        return self.lora_A is not None

    def factors(self) -> tuple[Float[Array, "rank inputs"], Float[Array, "outputs rank"]]:
        """Returns A and B."""
        assert self.lora_A is not None and self.lora_B is not None
        return self.lora_A.get_value(), self.lora_B.get_value()

    def project_down(
        self, x: Float[Array, "tokens inputs"], dropout: Dropout | None
    ) -> Float[Array, "tokens rank"]:
        """Returns `lora_scale * dropout(x) @ A.T`."""
        down, _ = self.factors()
        low_rank = einsum("ti,ri->tr", dropout(x) if dropout else x, down.astype(x.dtype))
        return checkpoint_name(low_rank, remat.KEPT) * self.lora_scale

    def gains(self, weight: Matrix, by_column: bool = False) -> Float[Array, " features"]:
        """Returns DoRA's float32 factor for each output: its magnitude over its norm in `V`.

        As in the paper and in PEFT, no gradient flows through the norm.
        """
        assert self.lora_magnitude is not None
        if self.fixed_gains is not None:
            return self.fixed_gains.get_value()
        weight, down, up = jax.lax.stop_gradient((weight, *self.factors()))
        if by_column:
            weight, down, up = weight.T, up.T, down.T
        norms = checkpoint_name(_row_norms(weight, down, up, self.lora_scale), remat.KEPT)
        return self.lora_magnitude.get_value() / norms

    def merged(self, weight: HostMatrix, by_column: bool = False) -> HostMatrix:
        """Returns, on the host and in float32, the one matrix that acts as the adapted one does."""
        down, up = (arrays.fetch_weight(factor) for factor in self.factors())
        merged = weight + self.lora_scale * up @ down
        if self.lora_magnitude is None:
            return merged
        magnitude = arrays.fetch_weight(self.lora_magnitude.get_value())
        gains = magnitude / np.maximum(host_norms(merged, by_column), LEAST_NORM)
        return merged * (gains if by_column else gains[:, None])


def host_norms(matrix: HostMatrix, by_column: bool = False) -> Float[np.ndarray, " features"]:
    """Returns the length of each row or column. It is summed in float64, to be alike anywhere."""
    squares = np.square(matrix.astype(np.float32, copy=False))
    return np.sqrt(squares.sum(0 if by_column else 1, dtype=np.float64)).astype(np.float32)


def _row_norms(
    weight: Matrix,
    down: Float[Array, "rank inputs"],
    up: Float[Array, "outputs rank"],
    scale: float,
) -> Float[Array, " outputs"]:
    """Returns the norms of the rows of `W + scale * B @ A`, without making that matrix.

    For a row w of W and b of scale * B, the square is |w|^2 + b . (2 A w + A A^T b).
    """
    down = down.astype(weight.dtype)
    up = scale * up.astype(jnp.float32)
    along_down = einsum_float32("oi,ri->or", weight, down)
    gram = einsum_float32("ri,si->rs", down, down)
    squares = jnp.square(weight.astype(jnp.float32)).sum(1)
    squares += (up * (2 * along_down + einsum("or,rs->os", up, gram))).sum(1)
    return jnp.sqrt(jnp.maximum(squares, LEAST_NORM**2))
