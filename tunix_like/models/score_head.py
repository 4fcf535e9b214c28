"""Turns a language model into one that gives each position a score: a reward model or a critic."""

import dataclasses

import numpy as np
from flax import nnx

from tunix_like.devices import arrays
from tunix_like.errors import UserError, require
from tunix_like.models.decoder import Decoder
from tunix_like.models.families.common import Config
from tunix_like.models.modules import Linear
from tunix_like.models.variables import declare, set_sharded

CLASSIFIER = "ForSequenceClassification"


def attach(model: nnx.Module, pad_token_id: int | None) -> Decoder:
    """Replaces the model's head, in place, by a scalar one that starts at zero, and returns it.

    A model that has a scalar head already keeps it.
    """
    if not isinstance(model, Decoder):
        raise UserError(
            "A reward model or a critic needs a scalar head, which only a model from tl.load can "
            "be given. For PPO on your own model, give RLCluster such a model as its critic."
        )
    if model.has_scalar_head:
        return model
    require(
        (pad_token_id or 0) < model.vocab_size,
        "The model has no embedding for the padding token. "
        "Set tokenizer.pad_token = tokenizer.eos_token.",
    )
    head = Linear(model.spec.dim, 1, (None, None))
    if model.source.lora:
        head.weight = declare(nnx.LoRAParam, head.shape, (None, None))
    zeros = arrays.put(np.zeros(head.shape, np.float32), model.mesh, holds=arrays.WEIGHTS)
    set_sharded(head.weight, zeros, model.mesh)
    model.score = head
    model.lm_head = None
    model.head_rows = None
    model.tied_head = None
    config = _classifier_config(model.source.config, pad_token_id)
    model.source = dataclasses.replace(model.source, config=config, generation_config={})
    return model


def _classifier_config(config: Config, pad_token_id: int | None) -> Config:
    config = dict(config)
    if config.get("pad_token_id") is None:  # transformers can't score a batch without one.
        config["pad_token_id"] = pad_token_id
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"pad_token_id": config["pad_token_id"]}
    architectures = config.get("architectures") or [CLASSIFIER]
    config["architectures"] = [name.partition("For")[0] + CLASSIFIER for name in architectures]
    return config | {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def is_classifier(config: Config) -> bool:
    return any(name.endswith(CLASSIFIER) for name in config.get("architectures") or [])
