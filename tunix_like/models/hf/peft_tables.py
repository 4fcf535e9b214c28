"""What an adapter in PEFT's format holds of the base's embedding and head.

Beside their low-rank updates, that may be single rows (`trainable_token_indices`), or the whole
frozen tables, which may have another number of rows than the base's.
"""

import dataclasses
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from tunix_like.devices import arrays
from tunix_like.errors import require
from tunix_like.models import lora, token_rows, vocabulary
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.adapter_config import CONFIG, MODULE_PREFIX, WEIGHTS
from tunix_like.models.hf.tensors import StoredTensors
from tunix_like.models.lora import EMBEDDING, HEAD, TABLES

# A frozen table's name depends on what PEFT has wrapped it in.
PLAIN = "weight"
UNDER_LORA = "base_layer.weight"
UNDER_ROWS = "token_adapter.base_layer.weight"
UNDER_SAVED = "original_module.weight"
# Despite the word "delta" in this name, PEFT stores the rows themselves.
ROWS = "token_adapter.trainable_tokens_delta"
# With the frozen tables, PEFT stores a second copy of one that is trained whole.
SAVED_AGAIN = "modules_to_save.weight"
# A table is padded to a round size by at most this many rows.
MOST_SPARE_ROWS = 4096

TrainedTokens = dict[str, list[int]]  # The ids of the rows that an adapter holds, by table.


@dataclass
class StoredTables:
    """The tensors to write, and what adapter_config.json must say of them."""

    weights: dict[str, np.ndarray] = field(default_factory=dict)
    token_indices: dict[str, tuple[int, ...]] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)


def to_store(model: Decoder) -> StoredTables:
    """Returns trained rows as PEFT's trainable tokens where it can take them, and else in tables.

    It can't where it has wrapped the table in something else, or where it would tie rows that the
    model keeps apart.
    """
    stored = StoredTables()
    adapted = lora.adapters(model)
    frozen_tables = token_rows.frozen_tables(model)
    # The base has one table, and the model has two that both differ from it.
    are_both_own = model.source.was_untied and len(frozen_tables) == len(TABLES)
    for table, linear in frozen_tables.items():
        users = _users(model, table)
        rows = token_rows.trained_rows(model).get(table)
        is_wrapped = model.source.was_untied or any(user in adapted for user in users)
        has_indices = rows is not None and not is_wrapped
        if rows and has_indices:
            stored.token_indices[model.source.module_name(table)] = rows.ids
            stored.weights[_name(model, table, ROWS)] = token_rows.values(model, table)
        if model.source.has_own_tables or are_both_own or (rows and is_wrapped):
            weight = arrays.fetch_weight(linear.weight.get_value())
            if not has_indices:
                weight = token_rows.with_trained_rows(model, table, weight)
            for user in users:
                ending = UNDER_LORA if user in adapted else UNDER_ROWS if has_indices else PLAIN
                stored.weights[_name(model, user, ending)] = weight
    if are_both_own:
        stored.modules_to_save = list(TABLES)
    return stored


def resize(model: Decoder, stored: StoredTensors, trained_tokens: TrainedTokens) -> None:
    """Gives the base as many tokens as it had when the adapter was trained."""
    token_count = len(model.source.tokenizer)
    token_axes = {
        _name(model, EMBEDDING, "lora_embedding_A"): 1,
        _name(model, HEAD, "lora_B.weight"): 0,
    }
    for table in TABLES:
        token_axes |= {_name(model, table, end): 0 for end in (PLAIN, UNDER_LORA, UNDER_ROWS)}
    sizes = [
        stored.shape(name)[axis]
        for name, axis in token_axes.items()
        if name in stored.dtypes and len(stored.shape(name)) == 2
    ]
    new_ids = [i for ids in trained_tokens.values() for i in ids if i < token_count]
    size = sizes[0] if sizes else max(model.vocab_size, max(new_ids, default=0) + 1)
    require(
        0 < size <= max(model.vocab_size, token_count) + MOST_SPARE_ROWS,
        f"{WEIGHTS} is for a model with {size} tokens, but its base has {model.vocab_size} and its "
        f"tokenizer {token_count}. Put the tokenizer that it was trained with in its folder.",
    )
    if size != model.vocab_size:
        vocabulary.resize(model, size)


def read(model: Decoder, stored: StoredTensors, trained_tokens: TrainedTokens) -> set[str]:
    """Sets the frozen tables and the trained rows. Returns the names that it has accounted for."""
    trained_tokens = dict(trained_tokens)
    if model.spec.tied_embeddings and HEAD in trained_tokens:
        if trained_tokens[HEAD] == trained_tokens.get(EMBEDDING):
            del trained_tokens[HEAD]
        elif not lora.adapters(model).keys() & set(TABLES) and not model.has_scalar_head:
            lora.untie(model)

    frozen_tables = token_rows.frozen_tables(model)
    for table in frozen_tables:
        _read_frozen(model, stored, table)
    for table, ids in trained_tokens.items():
        require(
            table in frozen_tables and all(i in range(model.vocab_size) for i in ids),
            f"trainable_token_indices in {CONFIG} names rows of {table} "
            "that the base model does not have as its own.",
        )
        name = _name(model, table, ROWS)
        require(
            name in stored.dtypes and stored.shape(name) == (len(set(ids)), model.spec.dim),
            f"{WEIGHTS} does not hold one row of {table} "
            f"for each of trainable_token_indices in {CONFIG}.",
        )
        token_rows.set_values(model, table, ids, stored.host(name))

    endings = (PLAIN, UNDER_LORA, UNDER_ROWS, UNDER_SAVED, SAVED_AGAIN)
    names = {_name(model, table, ending) for table in TABLES for ending in endings}
    with_rows = [user for table in trained_tokens for user in _users(model, table)]
    return names | {_name(model, table, ROWS) for table in with_rows}


def _read_frozen(model: Decoder, stored: StoredTensors, table: str) -> None:
    """Replaces a frozen table by the adapter's copy, if it has one."""
    names = [_name(model, user, PLAIN) for user in _users(model, table)]
    base_is_tied = model.spec.tied_embeddings or model.source.was_untied
    for user in TABLES if base_is_tied else [table]:
        names += [_name(model, user, end) for end in (UNDER_LORA, UNDER_ROWS, UNDER_SAVED)]
    name = next((name for name in names if name in stored.dtypes), None)
    if name is None:
        return
    weight = token_rows.tables(model)[table].weight
    base = weight.get_value()
    # An export writes it again, so it is not rounded.
    dtype = model.compute_dtype if stored.dtypes[name] == model.compute_dtype else jnp.float32
    weight.set_value(stored.read([name], base.shape, base.sharding, dtype))
    model.source = dataclasses.replace(model.source, has_own_tables=True)


def _users(model: Decoder, table: str) -> tuple[str, ...]:
    """Returns the modules that compute with a table."""
    return TABLES if model.spec.tied_embeddings and not model.has_scalar_head else (table,)


def _name(model: Decoder, table: str, ending: str) -> str:
    return f"{MODULE_PREFIX}{model.source.module_name(table)}.{ending}"
