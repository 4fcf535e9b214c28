"""Trains single rows of the embedding and the head beside LoRA's adapters.

Pretraining pushes all the tokens that it never sees the same way, so their rows end up alike. No change to the layers
can then make one of them likely without the others, and a base model would never learn to end its turn.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tunix_like.devices import arrays, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.kernels.matmul import contract_wide
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.chat_template import ChatTemplate
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.modules import Adapter, Linear, TokenRows

# Both are shares of the mean length of a table's rows.
ALIKE = 0.1
SHORT = 1 / 3


def tables(model: Decoder) -> dict[str, Linear]:
    """The embedding and, unless it is tied or replaced, the head."""
    found = {"embed_tokens": model.ends.embed_tokens, "lm_head": model.ends.lm_head}
    return {name: table for name, table in found.items() if table is not None}


def never_trained(model: Decoder, tokenizer: Tokenizer) -> list[int]:
    """The tokens that training would teach, but whose rows pretraining did not train.

    These are the tokens added since the model was loaded, and those among the tokenizer's first and end tokens and its
    template's tokens whose row is short, or is nearly another row or the mean row, in the embedding or the head.
    """
    template = ChatTemplate(tokenizer).source
    added = {
        i: token.content
        for i, token in tokenizer.added_tokens_decoder.items()
        if i < model.spec.vocab_size
    }
    new = {i for i in added if i >= model.source.token_count}
    named = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    candidates = np.array(
        [i for i, text in added.items() if i in named or text in template], np.int32
    )
    if simulation.current() or not len(candidates):  # a dry run has no rows to look at
        return sorted(new)
    with sharding.using(model.mesh):
        verdicts = [
            _looks_untrained(table.weight.get_value(), candidates)
            for table in tables(model).values()
        ]
        is_untrained = np.any(arrays.fetch(verdicts), axis=0)
    return sorted(new.union(candidates[is_untrained].tolist()))


@program()
def _looks_untrained(table: Float[Array, "v d"], ids: Int[Array, " n"]) -> Bool[Array, " n"]:
    rows = table[ids]
    squares = jnp.square(table.astype(jnp.float32)).sum(1)
    usual_length = jnp.sqrt(squares).mean()
    squared_distances = squares[ids, None] + squares - 2 * contract_wide("nd,vd->nv", rows, table)
    to_nearest = jnp.where(ids[:, None] == jnp.arange(len(table)), jnp.inf, squared_distances).min(
        1
    )
    to_mean = jnp.square(rows - table.mean(0, dtype=jnp.float32)).sum(1)
    is_alike = jnp.minimum(to_nearest, to_mean) < (ALIKE * usual_length) ** 2
    return is_alike | (squares[ids] < (SHORT * usual_length) ** 2)


def attach(model: Decoder, ids: Iterable[int]) -> None:
    """Makes these tokens' rows trainable, in place. The model computes what it did before."""
    for name in tables(model):
        rows = trained_rows(model).get(name)
        earlier = rows.ids if rows else ()
        if new := sorted(set(ids) - set(earlier)):
            updates = np.zeros((len(earlier) + len(new), model.spec.dim), np.float32)
            if rows:
                updates[: len(earlier)] = arrays.fetch(rows.update.get_value())
            _set(model, name, [*earlier, *new], updates)


def trained_rows(model: Decoder) -> dict[str, TokenRows]:
    """By the name of their table."""
    found = {"embed_tokens": model.ends.embedding_rows, "lm_head": model.ends.head_rows}
    return {name: rows for name, rows in found.items() if rows is not None}


def values(model: Decoder, name: str) -> Float[np.ndarray, "n d"]:
    """A table's trained rows with their updates, as PEFT stores them."""
    rows = trained_rows(model)[name]
    return _frozen_rows(model, name, rows.ids) + arrays.fetch(rows.update.get_value())


def set_values(
    model: Decoder, name: str, ids: Sequence[int], values: Float[np.ndarray, "n d"]
) -> None:
    """Makes a table's rows trainable, starting from `values`."""
    _set(model, name, ids, values.astype(np.float32) - _frozen_rows(model, name, ids))


def _set(model: Decoder, name: str, ids: Sequence[int], updates: np.ndarray) -> None:
    update = Adapter(arrays.put(updates, model.mesh, holds=arrays.WEIGHTS), axes=(None, None))
    rows = nnx.data(TokenRows(ids, update))
    if name == "embed_tokens":
        model.ends.embedding_rows = rows
    else:
        model.ends.head_rows = rows


def _frozen_rows(model: Decoder, name: str, ids: Sequence[int]) -> Float[np.ndarray, "n d"]:
    with sharding.using(model.mesh):
        return arrays.fetch(_take(tables(model)[name].weight.get_value(), np.array(ids, np.int32)))


@program()
def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids].astype(jnp.float32)
