"""Writes a Hugging Face folder with random weights and a tokenizer of one word a token."""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks.workloads import CONFIGS, EOS, FIRST_WORD, PAD
from tunix_like.devices import sharding
from tunix_like.models import tensors
from tunix_like.models.decoder import variables
from tunix_like.models.load import build

CONSTANT = 1024


def stored_shapes(model):
    shapes = {}
    for path, variable in variables(model).items():
        names = model.source.stored_names(path, shape := variable.get_value().shape)
        shapes |= dict.fromkeys(names, shape[len(names) > 1 :])
    return shapes


def write(folder, config, stop_rate=0.0):
    """With a `stop_rate`, the end token has that probability after any text, and all others share the rest.

    The first hidden unit is then a constant that dwarfs the others. No layer writes to it, and the head reads it.
    """
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes, rng = stored_shapes(build(folder, sharding.make_mesh({"fsdp": 1}))), np.random.default_rng(0)

    def draw(name):
        shape = shapes[name]
        weight = np.ones(shape, np.float32) if "norm" in name else 0.02 * rng.standard_normal(shape, np.float32)
        if stop_rate and "embed_tokens" in name:
            weight[:, 0], weight[EOS, 0] = CONSTANT, 2 * CONSTANT
        elif stop_rate and "lm_head" in name:
            weight[:, 0], weight[EOS, 0] = 0, CONSTANT
        elif stop_rate and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
        elif stop_rate and name == "model.norm.weight":
            odds = (config["vocab_size"] - 1) * stop_rate / (1 - stop_rate)
            weight[0] = np.log(odds) / (CONSTANT * np.sqrt(config["hidden_size"]))
        return weight

    tensors.write(folder, {name: 4 * int(np.prod(shape)) for name, shape in shapes.items()}, draw)

    words = {"<pad>": PAD, "<eos>": EOS} | {f"w{i}": i for i in range(FIRST_WORD, config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


if __name__ == "__main__":
    write(Path(sys.argv[2]), CONFIGS[sys.argv[1]], *map(float, sys.argv[3:]))
