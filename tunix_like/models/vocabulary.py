"""Changes the number of rows in a model's embedding and head, so that new tokens have their own."""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np
from flax import nnx
from jax.sharding import Sharding
from jaxtyping import Int

from tunix_like.devices import arrays, sharding, simulation
from tunix_like.devices.programs import program
from tunix_like.models import token_rows
from tunix_like.models.decoder import Decoder
from tunix_like.models.fingerprint import base_checksums
from tunix_like.models.hf.chat_template import turn_end_ids
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.lora import adapter_param
from tunix_like.models.low_rank import host_norms
from tunix_like.models.modules import Linear
from tunix_like.models.variables import set_sharded


def fit(model: nnx.Module, tokenizer: Tokenizer) -> None:
    """Gives the tokens that were added since the model was loaded an embedding, in place.

    A padding token needs none, and a user's own module is left as it is.
    """
    if not isinstance(model, Decoder):
        return
    first_new = max(model.source.token_count, model.vocab_size)
    if len(tokenizer) <= first_new:
        return
    added = tokenizer.added_tokens_decoder
    new_ids = set(range(first_new, len(tokenizer))) - {tokenizer.pad_token_id}
    if new_ids and new_ids <= added.keys():  # Otherwise this is another model's tokenizer.
        grow(model, tokenizer, max(new_ids) + 1)


def grow(model: Decoder, tokenizer: Tokenizer, size: int) -> None:
    """Gives the model at least `size` tokens. Under LoRA, the new rows are trained."""
    old_size = model.vocab_size
    if size <= old_size:
        return
    is_watched = bool(model.source.base_checksums) and not simulation.current()
    before = base_checksums(model) if is_watched else {}
    resize(model, size)
    token_count = min(model.source.token_count, old_size)
    model.source = dataclasses.replace(model.source, token_count=token_count)
    if is_watched:
        # An adapter can hold the new rows, so a table that was as loaded still counts as that.
        checksums = dict(model.source.base_checksums)
        for name, checksum in base_checksums(model).items():
            if checksums.get(name) == before[name]:
                checksums[name] = checksum
        model.source = dataclasses.replace(model.source, base_checksums=checksums)
    if model.source.lora:
        token_rows.attach(model, range(old_size, size))
    new_ends = [i for i in turn_end_ids(tokenizer) if old_size <= i < size]
    start_as_end_of_text(model, tokenizer, new_ends)


def start_as_end_of_text(model: Decoder, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
    """Gives a new template's end tokens the rows of the EOS token, if theirs were never trained.

    An untrained row has a very low logit everywhere, which a short run can't raise, so the model
    would not learn to stop. The EOS token's row already means that a text is over.
    """
    eos_id = tokenizer.eos_token_id
    if eos_id is None or eos_id >= model.vocab_size or not end_ids:
        return
    untrained = token_rows.never_trained(model, tokenizer)
    ids = [i for i in end_ids if i in untrained]
    if not ids or eos_id in untrained:
        return
    if model.source.lora:
        token_rows.start_as(model, ids, eos_id)
    for variable in model.variables().values():
        is_frozen = model.source.lora and not isinstance(variable, nnx.LoRAParam)
        if variable.logical_axes[:1] == ("vocab",) and not is_frozen:
            table = variable.get_value()
            with sharding.using(model.mesh):
                variable.set_value(
                    _copy_row(table, eos_id, np.array(ids, np.int32), table.sharding)
                )


@program(static=("placement",), holds=arrays.WEIGHTS)
def _copy_row(
    table: jax.Array, source: int, targets: Int[np.ndarray, " n"], placement: Sharding
) -> jax.Array:
    return jax.lax.with_sharding_constraint(table.at[targets].set(table[source]), placement)


def resize(model: Decoder, size: int) -> None:
    """Cuts the model's tables to `size` rows, or extends them with their mean row.

    A token with the mean row is no likelier than the average token, so the model's predictions
    stay almost as they were (Hewitt 2021, "Initializing New Word Embeddings for Pretrained
    Language Models").
    """
    for name, variable in model.variables().items():
        if variable.logical_axes[:1] == ("vocab",):
            _resize_variable(model, name, variable, size)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Linear) and node.weight.logical_axes[0] == "vocab":
            node.shape = (size, node.shape[1])

    if size > model.vocab_size and not simulation.current():
        _set_new_magnitudes(model, model.vocab_size)

    sizes = {"vocab_size": size}
    if model.spec.layer_input_dim:
        sizes["vocab_size_per_layer_input"] = size
    model.source = model.source.with_config(**sizes)
    model.spec = dataclasses.replace(model.spec, vocab_size=size)
    model.vocab_size = size


def _set_new_magnitudes(model: Decoder, first_new: int) -> None:
    """Under DoRA, leaves the head's new rows as long as they are. The mean length is greater."""
    adapter = model.head.adapter
    if adapter.lora_magnitude is None:
        return
    down, up = map(arrays.fetch_weight, adapter.factors())
    rows = arrays.fetch_weight(model.head.table.weight.get_value())[first_new:]
    magnitudes = arrays.fetch_weight(adapter.lora_magnitude.get_value()).copy()
    magnitudes[first_new:] = host_norms(rows + adapter.lora_scale * up[first_new:] @ down)
    adapter.lora_magnitude = adapter_param(model, magnitudes, ["vocab"])


def _resize_variable(model: Decoder, name: str, variable: nnx.Variable, size: int) -> None:
    old = variable.get_value()
    shape = (size, *old.shape[1:])
    resized = np.empty(shape, old.dtype)
    if not simulation.current():
        # The host takes the mean, so that the model has the same bits on any mesh.
        rows = arrays.fetch_weight(old)
        stored_dtype = model.source.dtypes.get(model.source.stored_name(name)) or old.dtype
        resized[: len(rows)] = rows[:size]
        resized[len(rows) :] = rows.mean(0, dtype=np.float64).astype(stored_dtype)
    target = sharding.named(model.mesh, variable.logical_axes, shape)
    value = arrays.read_weight(shape, old.dtype, target, resized.__getitem__)
    set_sharded(variable, value, model.mesh)
