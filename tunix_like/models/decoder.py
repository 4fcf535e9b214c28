"""The decoder-only transformer that every model family is an instance of."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from tunix_like.devices import sharding
from tunix_like.devices.programs import nestable_program, program
from tunix_like.errors import require
from tunix_like.models.embedding import DecoderHead, Embedder, PerLayerEmbedding
from tunix_like.models.language_model import LanguageModel, ModelOutput, Runner, call_inline
from tunix_like.models.layers import DecoderLayer, LayerInputs
from tunix_like.models.layout import LayerCache, Layout, Padded, VisibleKV
from tunix_like.models.low_rank import LowRank
from tunix_like.models.modules import Linear, RMSNorm, TokenRows
from tunix_like.models.rope import CosSin, Rope
from tunix_like.models.source import Source
from tunix_like.models.spec import AttentionSpec, ModelSpec
from tunix_like.shapes import WIDTH_MULTIPLE, round_up


class Decoder(LanguageModel):
    """A causal language model on a mesh. Get one from `tunix_like.load`.

    It is an ordinary NNX module, whose attribute names are those of Hugging Face checkpoints.
    """

    def __init__(self, spec: ModelSpec, source: Source, mesh: Mesh, dtype: DTypeLike) -> None:
        def table(width: int) -> Linear:
            return Linear(width, spec.vocab_size, ("vocab", "embed"))

        self.spec = spec
        self.source = source
        self.mesh = mesh
        self.compute_dtype = jnp.dtype(dtype)
        self.vocab_size = spec.vocab_size
        self.max_positions = spec.max_positions

        self.embed_tokens = table(spec.dim)
        self.layers = nnx.List([DecoderLayer(spec, i) for i in range(len(spec.layers))])
        self.norm = RMSNorm(spec.dim, spec.norm_eps, spec.norm_offset)
        self.lm_head: Linear | None = nnx.data(None if spec.tied_embeddings else table(spec.dim))
        if spec.layer_input_dim:
            width = spec.layer_input_dim * len(spec.layers)
            self.embed_tokens_per_layer = table(width)
            self.per_layer_model_projection = Linear(spec.dim, width, (None, "embed"))
            self.per_layer_projection_norm = RMSNorm(spec.layer_input_dim, spec.norm_eps)

        # `score_head.attach` sets the first of these, and `token_rows.attach` the others.
        self.score: Linear | None = nnx.data(None)
        self.embedding_rows: TokenRows | None = nnx.data(None)
        self.head_rows: TokenRows | None = nnx.data(None)
        # `lora.attach` sets this if a tied head and the embedding are adapted apart.
        self.tied_head: LowRank | None = nnx.data(None)

    def __call__(self, token_ids: Int[ArrayLike, "b t"]) -> Float[Array, "b t vocab"]:
        """Returns float32 logits for each next token. Padding on the right is harmless.

        A model with a scalar head returns one score in place of the logits, as `[b, t, 1]`.
        """
        return self.logits(self.hidden_states(token_ids))

    def hidden_states(self, token_ids: Int[ArrayLike, "b t"]) -> Float[Array, "b t dim"]:
        """Returns the last layer's output, after the final norm and in the compute type."""
        sharding.require_present(self.mesh)
        return _hidden_states(self.without_source(), self._checked(token_ids))

    def logits(self, hidden_states: Float[Array, "*b dim"]) -> Float[Array, "*b vocab"]:
        """Applies the head to some or all of what `hidden_states` returned."""
        return _logits(self.mesh, self.head, hidden_states)

    def forward(
        self,
        tokens: Int[Array, " tokens"],
        layout: Layout,
        caches: Sequence[LayerCache] | None = None,
        *,
        run: Runner = call_inline,
    ) -> ModelOutput:
        """The forward pass up to the final norm, for training, scoring, prefill and decoding.

        Args:
            tokens: A flat list of token ids.
            layout: Says how the tokens form sequences, and reads and writes the caches.
            caches: One for each layer, if the layout uses them.
            run: Calls each stage.
        """
        cos_sin = functools.cache(lambda rope: _cos_sin(rope, layout.positions))
        caches = list(caches or [None] * len(self.layers))
        kv_of_layer: dict[int, VisibleKV] = {}

        residual, embeddings = run(self.embedder, tokens)
        for i, (layer, spec) in enumerate(zip(self.layers, self.spec.layers, strict=True)):
            inputs = LayerInputs(
                layout=layout,
                cos_sin=cos_sin(spec.mixer.rope) if isinstance(spec.mixer, AttentionSpec) else None,
                reused_kv=None if spec.kv_layer is None else kv_of_layer[spec.kv_layer],
                embedding=embeddings[i],
            )
            residual, caches[i], kv_of_layer[i] = run(layer, residual, inputs, caches[i])
        return ModelOutput(residual, caches)

    @property
    def embedder(self) -> Embedder:
        per_layer = None
        if self.spec.layer_input_dim:
            per_layer = PerLayerEmbedding(
                self.embed_tokens_per_layer,
                self.per_layer_model_projection,
                self.per_layer_projection_norm,
            )
        return Embedder(
            self.embed_tokens, self.embedding_rows, per_layer, self.spec, self.compute_dtype
        )

    @property
    def head(self) -> DecoderHead:
        if self.score is not None:
            return DecoderHead(self.norm, self.score)
        if self.lm_head is not None:
            return DecoderHead(self.norm, self.lm_head, self.head_rows, self.spec.logit_cap)
        return DecoderHead(
            self.norm, self.embed_tokens, self.embedding_rows, self.spec.logit_cap, self.tied_head
        )

    @property
    def has_scalar_head(self) -> bool:
        return self.score is not None

    def dtype_for_compute(self, variable: nnx.Variable) -> np.dtype:
        """Matrices are used in the compute type. Norms, biases and constants keep their own."""
        value = variable.get_value()
        is_matrix = isinstance(variable, nnx.Param) and value.ndim > 1
        return self.compute_dtype if is_matrix else value.dtype

    def _checked(self, token_ids: Int[ArrayLike, "b t"]) -> Int[Array, "b t"]:
        ids = jnp.asarray(token_ids)
        require(
            ids.ndim == 2 and ids.size and jnp.issubdtype(ids.dtype, jnp.integer),
            f"token_ids must be integers of shape [batch, length], not {ids.dtype}{ids.shape}.",
        )
        return ids


# This is a program of its own. Within a layer's program, XLA would compute the sines again for
# each head, and again for the gradient.
@program(static=("rope",))
def _cos_sin(rope: Rope, positions: Int[Array, " tokens"]) -> CosSin:
    return rope.cos_sin(positions)


@nestable_program()
def _hidden_states(model: Decoder, token_ids: Int[Array, "b t"]) -> Float[Array, "b t dim"]:
    batch_size, length = token_ids.shape
    # Each data shard gets whole sequences, of a width that every kernel takes.
    rows = round_up(batch_size, sharding.shard_count(model.mesh))
    width = round_up(length, WIDTH_MULTIPLE)
    is_known = (token_ids >= 0) & (token_ids < model.vocab_size)
    padded = jnp.pad(
        jnp.where(is_known, token_ids, 0), [(0, rows - batch_size), (0, width - length)]
    )
    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        layout = Padded(jnp.broadcast_to(jnp.arange(width), (rows, width)))
        hidden = model.norm(model.forward(padded.ravel(), layout).residual.x)
    hidden = hidden.reshape(rows, width, -1)[:batch_size, :length]
    # Traced code can't raise an error, so an id without an embedding gives NaN from there on.
    follows_unknown = jnp.cumsum(~is_known, 1) > 0
    return jnp.where(follows_unknown[..., None], jnp.nan, hidden)


@nestable_program(static=("mesh",))
def _logits(
    mesh: Mesh, head: DecoderHead, hidden: Float[Array, "*b dim"]
) -> Float[Array, "*b vocab"]:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        logits = head.project(hidden.reshape(-1, hidden.shape[-1]))
    return logits.reshape(*hidden.shape[:-1], -1)
