"""The one model class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from tunix_like.config.lora import LoRAConfig
from tunix_like.devices.sharding import constrain
from tunix_like.errors import require
from tunix_like.kernels.matmul import contract_wide, project
from tunix_like.models.layers import Layer
from tunix_like.models.modules import Linear, RMSNorm, TokenRows, Tokens
from tunix_like.models.spec import ModelSpec
from tunix_like.models.stream import Stream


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
    prefix: str = "model."  # of the text model's tensors
    untouched: Mapping[str, Callable[[], Any]] = field(
        default_factory=dict
    )  # readers of the other tensors
    failed_kernels: tuple[str, ...] = ()  # a note on each that the reference stands in for
    tokenizer: Any = (
        None  # the one that `load` returned with the model; an adapter may have its own
    )
    token_count: int = 0  # of the tokenizer, when it was loaded
    # Files that an export passes on. They are held, because the folder may be gone or replaced by then.
    processor_files: Mapping[str, bytes] = field(default_factory=dict)
    sentence_pieces: bytes | None = None

    def stored_name(self, path: str) -> str:
        """The checkpoint's name for one of the decoder's variables. Load and export both go by it."""
        name = path.removeprefix("ends.")
        if name.startswith("lm_head.") and self.prefix.endswith(".model."):
            return self.prefix.removesuffix("model.") + name
        return name if name.startswith(("lm_head.", "score.")) else self.prefix + name

    def stored_names(self, path: str, shape: tuple[int, ...]) -> list[str]:
        """As `stored_name`, except that stacked experts are stored one by one."""
        start, stacked, end = self.stored_name(path).partition(".experts.")
        return (
            [f"{start}{stacked}{i}.{end}.weight" for i in range(shape[0])] if stacked else [start]
        )


class Ends(nnx.Module):
    """What comes before and after the layers. They are one module because they may share a weight."""

    def __init__(self, spec: ModelSpec, compute_dtype: Any) -> None:
        self.spec, self.compute_dtype = spec, compute_dtype
        self.embed_tokens = Linear(spec.dim, spec.vocab_size, ("vocab", "embed"))
        self.norm = RMSNorm(spec.dim, spec.norm_eps, spec.norm_offset)
        self.lm_head = (
            None if spec.tied_embeddings else Linear(spec.dim, spec.vocab_size, ("vocab", "embed"))
        )
        self.score: Linear | None = None
        self.embedding_rows: TokenRows | None = None
        self.head_rows: TokenRows | None = None
        if width := spec.layer_input_dim * len(spec.layers):
            self.embed_tokens_per_layer = Linear(width, spec.vocab_size, ("vocab", "embed"))
            self.per_layer_model_projection = Linear(spec.dim, width, (None, "embed"))
            self.per_layer_projection_norm = RMSNorm(spec.layer_input_dim, spec.norm_eps)

    def embed(self, tokens: Int[Array, " t"]) -> Stream:
        def look_up(table: Linear, scale: float, trained: TokenRows | None = None) -> Array:
            # Each device looks up its own slice of the features, and they then exchange those for whole tokens.
            rows = constrain(
                table.weight[...].at[tokens].get(mode="promise_in_bounds"), "replica", "embed"
            )
            if trained is not None:
                rows = rows + trained.embeddings(tokens)
            return rows.astype(self.compute_dtype) * scale

        spec = self.spec
        stream = {"x": look_up(self.embed_tokens, spec.embedding_scale, self.embedding_rows)}
        if spec.expert_layers:
            stream["routing"] = jnp.zeros(
                (len(tokens), 2, spec.expert_layers[0].experts), jnp.float32
            )
        if spec.layer_input_dim:
            shape = len(tokens), len(spec.layers), spec.layer_input_dim
            projected = (self.per_layer_model_projection(stream["x"]) * spec.dim**-0.5).reshape(
                shape
            )
            own = look_up(self.embed_tokens_per_layer, spec.layer_input_dim**0.5).reshape(shape)
            inputs = (self.per_layer_projection_norm(projected) + own) * 0.5**0.5
            stream |= {f"input.{i}": inputs[:, i] for i in range(len(spec.layers))}
        return {name: constrain(value, "batch") for name, value in stream.items()}

    def logits(self, hidden: Tokens) -> Float[Array, "t v"]:
        weight, cap = (self.lm_head or self.embed_tokens).matrix(hidden.dtype), self.spec.logit_cap
        hidden = self.norm(hidden)
        logits = constrain(project(hidden, weight, contract_wide), "batch", "vocab")
        trained = self.embedding_rows if self.lm_head is None else self.head_rows
        if trained is not None:
            logits = constrain(
                logits + trained.logits(hidden, self.spec.vocab_size), "batch", "vocab"
            )
        return cap * jnp.tanh(logits / cap) if cap else logits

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
        self.layers = nnx.List([Layer(spec, i) for i in range(len(spec.layers))])

    def require_language_head(self) -> None:
        require(
            self.ends.score is None,
            "This model has a scalar head, so it gives scores and not text.",
        )


def variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """A module's own variables, not copies, by dotted path."""
    nodes = nnx.iter_graph(module)
    return {
        ".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)
    }
