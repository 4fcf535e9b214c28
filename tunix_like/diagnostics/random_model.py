"""Writes a Hugging Face model folder with random weights.

Its tokenizer has one word for each token: "w2" is token 2, "w3" is token 3, and so on.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tunix_like.devices import sharding
from tunix_like.models.decoder import Decoder
from tunix_like.models.footprint import FLOAT32_BYTES
from tunix_like.models.hf import tensors
from tunix_like.models.hf.load import build

PAD = 0
EOS = 1
FIRST_WORD = 2
WEIGHT_STD = 0.02


def stored_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in the model's checkpoint, by its name there."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path, variable in model.variables().items():
        shape = variable.get_value().shape
        names = model.source.stored_names(path, shape)
        is_stack_of_experts = len(names) > 1  # Each expert is stored as a tensor of its own.
        for name in names:
            shapes[name] = shape[1:] if is_stack_of_experts else shape
    return shapes


def write(
    folder: Path, config: dict[str, Any], adjust: Callable[[str, np.ndarray], None] | None = None
) -> None:
    """Writes a model whose norms are ones, and whose other weights are normally distributed.

    Args:
        config: The contents of config.json.
        adjust: It is called with each tensor's name and value, and may change the value in place.
    """
    write_without_weights(folder, config)
    shapes = stored_shapes(build(folder, sharding.make_mesh()))
    rng = np.random.default_rng(0)

    def make_tensor(name: str) -> np.ndarray:
        if "norm" in name:
            weight = np.ones(shapes[name], np.float32)
        else:
            weight = WEIGHT_STD * rng.standard_normal(shapes[name], np.float32)
        if adjust:
            adjust(name, weight)
        return weight

    byte_counts = {name: FLOAT32_BYTES * math.prod(shape) for name, shape in shapes.items()}
    tensors.write(folder, byte_counts, make_tensor)


def write_without_weights(folder: Path, config: dict[str, Any]) -> None:
    """Writes the config and the tokenizer, which are enough for a dry run."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))

    words = {f"w{i}": i for i in range(FIRST_WORD, config["vocab_size"])}
    vocabulary = {"<pad>": PAD, "<eos>": EOS} | words
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))

    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "eos_token": "<eos>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
