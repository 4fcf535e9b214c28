"""`load`, which takes a Hugging Face model, an adapter, or a checkpoint of one of our runs."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from jax.typing import DTypeLike

from tunix_like import profiling
from tunix_like.config.lora import LoRAConfig
from tunix_like.devices import sharding
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.hf.load import ModelName, build_pretrained, is_adapter, load_pretrained
from tunix_like.models.hf.new_tokens import NewTokens
from tunix_like.models.hf.template_choice import TemplateName, customize
from tunix_like.runs import run_folder


@profiling.phase("load")
def load(
    name: ModelName,
    *,
    mesh: sharding.MeshLike = None,
    lora: LoRAConfig | None = None,
    base_model: ModelName | None = None,
    chat_template: TemplateName | None = None,
    added_tokens: Sequence[str] = (),
    compute_dtype: DTypeLike | None = None,
    attention: Literal["fused", "plain"] = "fused",
) -> tuple[Decoder, Tokenizer]:
    """Returns the model, which is a Flax NNX module, and its tokenizer.

    Args:
        name: A hub id, or a folder on disk or at gs://. It may hold a language model, a classifier
            with one label, a PEFT adapter for either, or a checkpoint, as out/checkpoints/300 does.
        mesh: A `Mesh`, or axis sizes such as `{"fsdp": 4, "tp": 2}`. The default is FSDP over all
            devices.
        lora: Adds adapters. By default, only those are then trained.
        base_model: If `name` is an adapter or a checkpoint, this is the model that it was trained
            from, in place of the one that it names.
        chat_template: Replaces the model's chat template. It is the hub id or folder of a model
            that has one, a Jinja file, or "default". Tokens that it needs are added.
        added_tokens: Texts that each become one token, with an embedding that is trained.
        compute_dtype: "bfloat16", "float16" or "float32". The default is bfloat16 on
            accelerators, float16 on a GPU without it, and float32 on a CPU.
        attention: "plain" uses the reference attention in place of the accelerator's kernels.
    """
    options: dict[str, Any] = {"mesh": mesh, "compute_dtype": compute_dtype, "attention": attention}
    if not run_folder.names_a_checkpoint(name):
        return load_pretrained(
            name,
            lora=lora,
            base_model=base_model,
            chat_template=chat_template,
            added_tokens=added_tokens,
            **options,
        )

    from tunix_like.runs.checkpoint_model import CheckpointModel  # Orbax takes a second to import.

    stored = CheckpointModel(name, base_model)
    model, tokenizer = stored.load(functools.partial(load, **options), lora)
    NewTokens(tokenizer, chat_template, added_tokens).embed(model, is_tuned=True)
    return model, tokenizer


def needs_base(name: ModelName) -> bool:
    """Returns whether a model is an adapter or a checkpoint. A name that is wrong is refused."""
    if run_folder.names_a_checkpoint(name):
        from tunix_like.runs.checkpoint import Checkpoint

        Checkpoint.open(name)
        return True
    return is_adapter(name)


def load_without_weights(
    name: ModelName,
    *,
    base_model: ModelName | None = None,
    chat_template: TemplateName | None = None,
    added_tokens: Sequence[str] = (),
) -> tuple[Decoder, Tokenizer]:
    """Returns the base with shapes in place of weights, and the tokenizer that `load` gives."""
    if run_folder.names_a_checkpoint(name):
        from tunix_like.runs.checkpoint_model import CheckpointModel

        stored = CheckpointModel(name, base_model)
        model, tokenizer = load_without_weights(stored.start)
        tokenizer = stored.tokenizer() or tokenizer
    else:
        model, tokenizer = build_pretrained(name, base_model)
    customize(tokenizer, chat_template, added_tokens)
    return model, tokenizer
