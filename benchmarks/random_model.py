"""Writes a Hugging Face folder with random weights and a tokenizer of one word a token."""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks.workloads import CONFIGS, EOS, FIRST_WORD, PAD
from tunix_like import sharding
from tunix_like.models import tensors
from tunix_like.models.decoder import variables
from tunix_like.models.load import build


def stored_shapes(model):
    shapes = {}
    for path, variable in variables(model).items():
        names = model.source.stored_names(path, shape := variable.get_value().shape)
        shapes |= dict.fromkeys(names, shape[len(names) > 1 :])
    return shapes


def write(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    model = build(folder, sharding.make_mesh({"fsdp": 1}))
    shapes = stored_shapes(model)
    rng = np.random.default_rng(0)

    def draw(name):
        return (
            np.ones(shapes[name], np.float32)
            if "norm" in name
            else 0.02 * rng.standard_normal(shapes[name], np.float32)
        )

    tensors.write(folder, {name: 4 * int(np.prod(shape)) for name, shape in shapes.items()}, draw)

    words = {"<pad>": PAD, "<eos>": EOS} | {f"w{i}": i for i in range(FIRST_WORD, config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


if __name__ == "__main__":
    write(Path(sys.argv[2]), CONFIGS[sys.argv[1]])
