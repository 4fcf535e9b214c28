"""Trains single rows of the embedding and the head beside LoRA's adapters.

Pretraining pushes all the tokens that it never sees the same way, so their rows end up alike. No
change to the layers can then make one of them likely without the others, and a base model would
never learn to end its turn.
"""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tunix_like.devices import arrays, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.kernels.matmul import einsum_float32
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.chat_template import ChatTemplate
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.lora import adapter_param
from tunix_like.models.modules import Linear, TokenRows

# A row counts as untrained if it is this near another, or this short. Both are shares of the mean
# length of the table's rows.
ALIKE = 0.1
SHORT = 1 / 3

RowValues = Float[np.ndarray, "ids dim"]


def tables(model: Decoder) -> dict[str, Linear]:
    """Returns the embedding and, unless it is tied or replaced, the head."""
    if model.lm_head is None:
        return {"embed_tokens": model.embed_tokens}
    return {"embed_tokens": model.embed_tokens, "lm_head": model.lm_head}


def frozen_tables(model: Decoder) -> dict[str, Linear]:
    """Returns those of the tables that `modules_to_save` does not train whole."""
    return {
        name: table
        for name, table in tables(model).items()
        if not isinstance(table.weight, nnx.LoRAParam)
    }


def trained_rows(model: Decoder) -> dict[str, TokenRows]:
    """Returns the trainable rows, by the name of their table."""
    by_table = {"embed_tokens": model.embedding_rows, "lm_head": model.head_rows}
    return {table: rows for table, rows in by_table.items() if rows is not None}


def never_trained(model: Decoder, tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that training would teach, but whose rows pretraining did not train.

    These are the tokens added since the model was loaded, and the first, end and template tokens
    whose row is short, or is nearly another row or the mean row, in the embedding or the head.
    """
    template = ChatTemplate(tokenizer).source_and_samples
    added = {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token_id < model.vocab_size
    }
    new_ids = {token_id for token_id in added if token_id >= model.source.token_count}
    first_and_end = (tokenizer.bos_token_id, tokenizer.eos_token_id)
    candidates = np.array(
        [i for i, text in added.items() if i in first_and_end or text in template], np.int32
    )
    if simulation.current() or not len(candidates):  # A dry run has no rows to look at.
        return sorted(new_ids)
    with sharding.using(model.mesh):
        verdicts = [
            _looks_untrained(table.weight.get_value(), candidates)
            for table in tables(model).values()
        ]
        is_untrained = np.any(arrays.fetch(verdicts), axis=0)
    return sorted(new_ids.union(candidates[is_untrained].tolist()))


@program()
def _looks_untrained(table: Float[Array, "vocab dim"], ids: Int[Array, " n"]) -> Bool[Array, " n"]:
    rows = table[ids]
    squares = jnp.square(table.astype(jnp.float32)).sum(1)
    usual_length = jnp.sqrt(squares).mean()
    squared_distances = squares[ids, None] + squares - 2 * einsum_float32("nd,vd->nv", rows, table)
    is_itself = ids[:, None] == jnp.arange(len(table))
    to_nearest = jnp.where(is_itself, jnp.inf, squared_distances).min(1)
    to_mean = jnp.square(rows - table.mean(0, dtype=jnp.float32)).sum(1)
    is_alike = jnp.minimum(to_nearest, to_mean) < (ALIKE * usual_length) ** 2
    is_short = squares[ids] < (SHORT * usual_length) ** 2
    return is_alike | is_short


def attach(model: Decoder, ids: Iterable[int]) -> None:
    """Makes these tokens' rows trainable, in place. The model computes what it did before."""
    for table in frozen_tables(model):
        earlier = trained_rows(model).get(table)
        earlier_ids = earlier.ids if earlier else ()
        new_ids = sorted(set(ids) - set(earlier_ids))
        if not new_ids:
            continue
        updates = np.zeros((len(earlier_ids) + len(new_ids), model.spec.dim), np.float32)
        if earlier:
            updates[: len(earlier_ids)] = arrays.fetch(earlier.update.get_value())
        set_updates(model, table, [*earlier_ids, *new_ids], updates)


def values(model: Decoder, table: str) -> RowValues:
    """Returns a table's trained rows with their updates added, as PEFT stores them."""
    rows = trained_rows(model)[table]
    return _frozen_rows(model, table, rows.ids) + arrays.fetch(rows.update.get_value())


def with_trained_rows(model: Decoder, table: str, weight: np.ndarray) -> np.ndarray:
    """Returns a table's weight on the host with its trained rows, if any, put in."""
    if rows := trained_rows(model).get(table):
        weight = weight.astype(np.float32)
        weight[list(rows.ids)] = values(model, table)
    return weight


def set_values(model: Decoder, table: str, ids: Sequence[int], values: RowValues) -> None:
    """Makes a table's rows trainable, starting from `values`."""
    set_updates(model, table, ids, values.astype(np.float32) - _frozen_rows(model, table, ids))


def start_as(model: Decoder, ids: Sequence[int], source_id: int) -> None:
    """Makes these tokens' rows trainable, starting from the frozen row of another token."""
    attach(model, ids)
    for table, rows in trained_rows(model).items():
        updates = arrays.fetch(rows.update.get_value()).copy()
        differences = _frozen_rows(model, table, [source_id]) - _frozen_rows(model, table, ids)
        updates[[rows.ids.index(i) for i in ids]] = differences
        set_updates(model, table, rows.ids, updates)


def set_updates(model: Decoder, table: str, ids: Sequence[int], updates: RowValues) -> None:
    """Makes exactly these rows of a table trainable, at their frozen values plus `updates`."""
    rows = TokenRows(ids, adapter_param(model, updates, (None, None)))
    if table == "embed_tokens":
        model.embedding_rows = rows
    else:
        model.head_rows = rows


def _frozen_rows(model: Decoder, table: str, ids: Sequence[int]) -> RowValues:
    with sharding.using(model.mesh):
        weight = tables(model)[table].weight.get_value()
        return arrays.fetch(_take(weight, np.array(ids, np.int32)))


@program()
def _take(table: Float[Array, "vocab dim"], ids: Int[Array, " n"]) -> Float[Array, "n dim"]:
    return table[ids].astype(jnp.float32)
