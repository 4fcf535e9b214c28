"""Turns a language model into one that gives each position a number: a reward model or a critic."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx

from tunix_like.devices import arrays
from tunix_like.errors import require
from tunix_like.models.decoder import Decoder
from tunix_like.models.modules import Adapter, Linear

CLASSIFIER = "ForSequenceClassification"


def attach(model: Decoder, pad_token_id: int | None) -> None:
    """Replaces the model's head, in place, by a scalar one that starts at zero. One that is there already stays."""
    if model.ends.score is not None:
        return
    require(
        (pad_token_id or 0) < model.spec.vocab_size,
        "The model has no embedding for the padding token. Set tokenizer.pad_token = tokenizer.eos_token.",
    )
    head = Linear(model.spec.dim, 1, (None, None))
    head.weight = Adapter(
        arrays.put(np.zeros(head.shape, np.float32), model.mesh, holds=arrays.WEIGHTS),
        axes=(None, None),
    )
    model.ends.score, model.ends.lm_head = nnx.data(head), None
    model.ends.head_rows = None
    config = dict(model.source.config)
    # transformers can't score a batch without a padding id.
    if config.get("pad_token_id") is None:
        config["pad_token_id"] = pad_token_id
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"pad_token_id": config["pad_token_id"]}
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    config["architectures"] = [
        name.partition("For")[0] + CLASSIFIER
        for name in config.get("architectures") or [CLASSIFIER]
    ]
    model.source = dataclasses.replace(model.source, config=config, generation_config={})


def is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith(CLASSIFIER) for name in config.get("architectures") or [])
