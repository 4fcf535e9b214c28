"""Tiny random models with a tokenizer of one byte a token, and helpers that many tests share."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import safetensors.numpy
import tokenizers

import tunix_like as tl
from tunix_like.devices import sharding
from tunix_like.diagnostics.random_model import stored_shapes
from tunix_like.models.hf import tensors
from tunix_like.models.hf.load import build
from tunix_like.models.variables import ungroup
from tunix_like.runs import defaults

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START, END = range(3)
TOKENS = len(CONTROL) + 256
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "vocab_size": 272,  # more rows than tokens, as in the real Qwen3
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "eos_token_id": END_OF_TEXT,
}
ONE_DEVICE = {"fsdp": 1}
_scratch = tempfile.TemporaryDirectory()


def write_tokenizer(path, control=CONTROL, **config):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: i for i, text in enumerate([*control, *alphabet])}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(control))
    if bos := config.get("bos_token"):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos} $A", None, [(bos, control.index(bos))]
        )
    core.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps(config))


def folder(seed=0, dtype="float32", **changes):
    """A checkpoint whose norms and biases are random too."""
    return _folder(seed, dtype, json.dumps(CONFIG | changes))


@functools.cache
def _folder(seed, dtype, config):
    path = Path(tempfile.mkdtemp(dir=_scratch.name))
    (path / "config.json").write_text(config)
    model = build(path, sharding.make_mesh(ONE_DEVICE))
    shapes = stored_shapes(model)
    rng = np.random.default_rng(seed)

    def draw(name):
        return (
            ("norm" in name or "scalar" in name) + 0.1 * rng.standard_normal(shapes[name])
        ).astype(jax.numpy.dtype(dtype))

    # Stored checkpoints and logits were made from weights that were drawn in this order.
    names = sorted(shapes, key=lambda name: ".layers." in name)
    tensors.write(path, dict.fromkeys(names, 1), draw)
    write_tokenizer(path, eos_token=CONTROL[END], pad_token=CONTROL[END], chat_template=TEMPLATE)
    return path


@functools.cache
def base_folder(tied=True):
    """A checkpoint that never saw chat: the template's tokens have the rows of unused ones."""
    path = Path(tempfile.mkdtemp(dir=_scratch.name))
    shutil.copytree(folder(tie_word_embeddings=tied), path, dirs_exist_ok=True)
    stored = safetensors.numpy.load_file(path / tensors.SINGLE)
    for name in stored.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        stored[name][[START, END, *range(TOKENS, CONFIG["vocab_size"])]] = stored[name][END]
    tensors.write_file(path / tensors.SINGLE, stored)
    write_tokenizer(path, eos_token=CONTROL[END_OF_TEXT], chat_template=TEMPLATE)
    return path


def load(path=None, **options):
    return tl.load(path or folder(), **{"mesh": ONE_DEVICE, "compute_dtype": "float32"} | options)


def weights(model):
    return {name: np.array(variable.get_value()) for name, variable in model.variables().items()}


def training(**options):
    """Unless told otherwise, a run takes one epoch at a constant rate, whatever its data."""
    return tl.TrainingConfig(**{"progress": False} | defaults.FIXED | options)


def _keep_gradient(grads, state, params):
    return jax.tree.map(lambda g: 0 * g, grads), grads


# An optimizer that moves nothing, and whose state is the latest gradient.
RECORDER = optax.GradientTransformation(
    lambda params: jax.tree.map(lambda w: 0 * w, params), _keep_gradient
)


def recorded_gradient(learner):
    gradient = ungroup(learner.trainer.optimizer.state[0])
    return {name: np.array(value) for name, value in gradient.items()}


def assert_close(got, expected, tolerance=1e-5):
    """Each array differs by at most `tolerance` of its own norm."""
    assert got.keys() == expected.keys()
    assert any(np.any(value) for value in expected.values())
    for name, value in expected.items():
        assert np.linalg.norm(got[name] - value) <= tolerance * np.linalg.norm(value), name


def share_of_letters(completions, **_):
    """A reward that a tiny model can learn in a few steps."""
    return [sum("a" <= c <= "z" for c in text) / max(len(text), 1) for text in completions]


def prompts(count, seed=0, longest=24):
    rng = np.random.default_rng(seed)
    return [
        {"prompt": "".join(rng.choice(list("0123456789+ "), rng.integers(2, longest)))}
        for _ in range(count)
    ]


def rl_learner(
    loaded, kind=None, config=None, rewards=share_of_letters, rollout=None, cluster=None, **options
):
    rollout = tl.RolloutConfig(**{"max_tokens_to_generate": 8} | (rollout or {}))
    cluster = tl.RLCluster(*loaded, **cluster or {})
    return (kind or tl.GRPOLearner)(cluster, config, rewards, training(**options), rollout)


class Compilations:
    """Counts the programs that are compiled, or fetched from the cache, in a `with` block."""

    def __enter__(self):
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def _listen(self, event, duration, **_):
        self.count += event == "/jax/core/compile/backend_compile_duration"


class Scripted:
    """A rollout engine that gives every prompt the same completions."""

    def __init__(self, *samples):
        self.samples = [
            tl.Sample(tokens, [-5.0] * len(tokens), reason) for tokens, reason in samples
        ]

    def update_weights(self, weights):
        pass

    def generate(self, requests, config):
        return [self.samples for _ in requests]
