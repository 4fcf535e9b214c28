"""Writes a Hugging Face folder with random weights and a tokenizer of one word a token: w2, w3 and so on."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tunix_like.devices import sharding
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import tensors
from tunix_like.models.hf.load import build

PAD, EOS, FIRST_WORD = 0, 1, 2


def stored_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in the model's checkpoint."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path, variable in model.variables().items():
        shape = variable.get_value().shape
        names = model.source.stored_names(path, shape)
        shapes |= dict.fromkeys(names, shape[1:] if len(names) > 1 else shape)
    return shapes


def write(
    folder: Path, config: dict[str, Any], adjust: Callable[[str, np.ndarray], None] | None = None
) -> None:
    """`adjust` gets each tensor with its name, and may change it in place."""
    write_without_weights(folder, config)
    shapes, rng = stored_shapes(build(folder, sharding.make_mesh())), np.random.default_rng(0)

    def draw(name: str) -> np.ndarray:
        shape = shapes[name]
        weight = (
            np.ones(shape, np.float32)
            if "norm" in name
            else 0.02 * rng.standard_normal(shape, np.float32)
        )
        if adjust:
            adjust(name, weight)
        return weight

    tensors.write(folder, {name: 4 * math.prod(shape) for name, shape in shapes.items()}, draw)


def write_without_weights(folder: Path, config: dict[str, Any]) -> None:
    """The config and the tokenizer, which are enough for a dry run."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = {"<pad>": PAD, "<eos>": EOS} | {
        f"w{i}": i for i in range(FIRST_WORD, config["vocab_size"])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "eos_token": "<eos>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
