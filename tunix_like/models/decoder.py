"""The one model class."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tunix_like.config.lora import LoRAConfig
from tunix_like.errors import require
from tunix_like.kernels.matmul import contract_wide
from tunix_like.models.layers import Layer, Tokens
from tunix_like.models.modules import Linear, RMSNorm
from tunix_like.models.spec import ModelSpec
from tunix_like.sharding import constrain


@dataclass(frozen=True, eq=False)
class Source:
    """What the model was loaded from, as far as sampling and export need it."""

    name: str  # the hub id, or the folder's absolute path
    folder: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    stop_ids: frozenset[int]
    dtypes: dict[str, Any]  # of each stored tensor
    lora: LoRAConfig | None = None

    def stored_name(self, path: str) -> str:
        """The checkpoint's name for one of the decoder's variables. Load and export both go by it."""
        name = path.removeprefix("ends.")
        return name if name.startswith(("lm_head.", "score.")) else f"model.{name}"


class Ends(nnx.Module):
    """What comes before and after the layers. They are one module because they may share a weight."""

    def __init__(self, spec: ModelSpec, compute_dtype: Any) -> None:
        self.compute_dtype = compute_dtype
        self.embed_tokens = Linear(spec.dim, spec.vocab_size, ("vocab", "embed"))
        self.norm = RMSNorm(spec.dim, spec.norm_eps)
        self.lm_head = None if spec.tied_embeddings else Linear(spec.dim, spec.vocab_size, ("vocab", "embed"))
        self.score: Linear | None = None

    def embed(self, tokens: Int[Array, " t"]) -> Tokens:
        rows = self.embed_tokens.weight[...].at[tokens].get(mode="promise_in_bounds")
        return constrain(rows.astype(self.compute_dtype), "batch")

    def logits(self, hidden: Tokens) -> Float[Array, "t v"]:
        weight = (self.lm_head or self.embed_tokens).matrix(hidden.dtype)
        return constrain(contract_wide("td,vd->tv", self.norm(hidden), weight), "batch", "vocab")

    def scores(self, hidden: Tokens) -> Float[Array, " t"]:
        assert self.score is not None
        return contract_wide("td,vd->tv", self.norm(hidden), self.score.matrix(hidden.dtype))[:, 0]


class Decoder(nnx.Module):
    """A causal language model on a mesh. Get one from `tunix_like.load`.

    It has no `__call__`: training and sampling run its parts one after another, through a `Snapshot`.
    """

    def __init__(self, spec: ModelSpec, source: Source, mesh: Mesh, compute_dtype: Any) -> None:
        self.spec, self.source, self.mesh = spec, source, mesh
        self.compute_dtype = jnp.dtype(compute_dtype)
        self.ends = Ends(spec, self.compute_dtype)
        self.layers = nnx.List([Layer(layer, spec) for layer in spec.layers])

    def require_language_head(self) -> None:
        require(self.ends.score is None, "This model has a scalar head, so it gives scores and not text.")


def variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """A module's own variables, not copies, by dotted path."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}
