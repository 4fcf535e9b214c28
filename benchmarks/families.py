"""Training and decoding speed of real models' layers, as a share of this machine's limit.

The weights are random. So that each model fits a small machine, it keeps one layer of each kind,
and a vocabulary of 4,096.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import tunix_like as tl
from benchmarks import random_model, workloads
from tunix_like.devices import arrays, sharding, startup
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.load import build

VOCAB, ROWS, LENGTH, BATCH, STEPS = 4096, 4, 256, 32, 8


def seconds(run, repeats=2):
    def once():
        began = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - began

    return statistics.median([once() for _ in range(repeats + 1)][1:])


def shortened(name):
    whole = build(
        files.locate(name, files.SMALL_FILES), sharding.make_mesh({"fsdp": 1}), attention="fused"
    )
    layers = list(
        dict.fromkeys(dataclasses.replace(layer, kv_layer=None) for layer in whole.spec.layers)
    )
    for i, layer in enumerate(layers):
        if getattr(layer.mixer, "reuses_kv", False):
            owned = dataclasses.replace(layer.mixer, reuses_kv=False)
            layers[i] = dataclasses.replace(
                layer, kv_layer=[other.mixer for other in layers].index(owned)
            )
    spec = dataclasses.replace(whole.spec, vocab_size=VOCAB, layers=tuple(layers))
    model, rng = (
        Decoder(spec, whole.source, whole.mesh, whole.compute_dtype),
        np.random.default_rng(0),
    )
    for path, variable in model.variables().items():
        noise = (rng.random(variable.get_value().shape, np.float32) - 0.5) / 16
        variable.set_value(arrays.put(noise + ("norm" in path or "scalar" in path), model.mesh))
    return model


def measure(model, tokenizer, flops, bandwidth):
    """The limit counts products with weights and, in decoding, one read of each weight a token."""
    sizes = {path: variable.get_value().size for path, variable in model.variables().items()}
    share = next((mlp.active / mlp.experts for mlp in model.spec.expert_layers), 1)
    looked_up = "embed_tokens_" if model.spec.tied_embeddings else "embed_tokens"
    weights = {path: size for path, size in sizes.items() if looked_up not in path}
    active = sum(size * (share if ".experts." in path else 1) for path, size in weights.items())
    read = sum(
        size * (1 - (1 - share) ** BATCH if ".experts." in path else 1)
        for path, size in weights.items()
    )
    words = np.random.default_rng(0).integers(2, VOCAB, (BATCH, LENGTH - 1))

    def decode(tokens):
        config = tl.RolloutConfig(max_tokens_to_generate=tokens)
        return seconds(
            lambda: len(
                tl.Sampler(model, tokenizer).generate([f"w{row[0]}" for row in words], config)
            )
        )

    step = (decode(1 + STEPS) - decode(1)) / STEPS
    limit = max(2 * active * BATCH / flops, read * model.compute_dtype.itemsize / bandwidth)
    learner, rows = (
        tl.SFTLearner(model, tokenizer),
        [{"text": " ".join(f"w{i}" for i in row)} for row in words[:ROWS]],
    )
    rate = ROWS * LENGTH / seconds(lambda: learner.step(rows), repeats=1)
    training = f"train {rate:6.0f} tokens/s ({6 * active * rate / flops:4.0%})"
    return f"{training}  decode {BATCH / step:6.0f} tokens/s ({limit / step:4.0%})"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("models", nargs="+", help="hub ids or folders; only the config is read")
    names = parser.parse_args().models
    tl.configure_process()
    startup.prepare()
    square = (
        jnp.ones((2048, 2048))
        if jax.default_backend() == "cpu"
        else jnp.ones((8192, 8192), jnp.bfloat16)
    )
    flops, long = (
        2 * len(square) ** 3 / seconds(lambda: square @ square, 30),
        jnp.ones((2**15, 4096)),
    )
    bandwidth = long.nbytes / seconds(lambda: long @ long[0])
    print(f"Measured limits: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as scratch:
        random_model.write(
            Path(scratch, "words"), workloads.CONFIGS["small"] | {"vocab_size": VOCAB}
        )
        tokenizer = files.load_tokenizer(Path(scratch, "words"))
    for name in names:
        print(
            f"{Path(name).name:28} {measure(shortened(name), tokenizer, flops, bandwidth)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
