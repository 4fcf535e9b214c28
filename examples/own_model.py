"""Trains a small transformer that is written here, in plain Flax NNX, with SFT, DPO and GRPO.

The task is to repeat a word's last letter: "cab=" is to be followed by "b".
"""

import itertools

import jax
import jax.numpy as jnp
import jsonargparse
import tokenizers
import transformers
from flax import nnx

import tunix_like as tl

LETTERS = "abcdef"


class Block(nnx.Module):
    def __init__(self, dim: int, rngs: nnx.Rngs):
        self.attention_norm = nnx.LayerNorm(dim, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, dim, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(dim, rngs=rngs)
        self.up = nnx.Linear(dim, 4 * dim, rngs=rngs)
        self.down = nnx.Linear(4 * dim, dim, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """All that the library needs of it is `__call__`, from token ids to logits."""

    def __init__(self, vocab_size: int, dim: int = 32, depth: int = 1, seed: int = 0):
        rngs = nnx.Rngs(seed)
        self.tokens = nnx.Embed(vocab_size, dim, rngs=rngs)
        self.positions = nnx.Embed(16, dim, rngs=rngs)
        self.blocks = nnx.List([Block(dim, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(dim, rngs=rngs)
        self.max_positions = 16

    def __call__(self, token_ids):
        x = self.tokens(token_ids) + self.positions(jnp.arange(token_ids.shape[1]))
        mask = nnx.make_causal_mask(token_ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.norm(x))


def make_tokenizer():
    """Returns a tokenizer with one token for each character."""
    vocabulary = {text: i for i, text in enumerate(["<end>", "=", *LETTERS])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def make_rows(method: str):
    rows = []
    for letters in itertools.product(LETTERS, repeat=3):
        answer = letters[-1]
        row = {"prompt": "".join(letters) + "="}
        if method == "sft":
            rows.append(row | {"completion": answer})
        elif method == "dpo":
            rows += [row | {"chosen": answer, "rejected": x} for x in LETTERS if x != answer]
        else:
            rows.append(row | {"answer": answer})
    return rows


def starts_right(completions, answer):
    return [float(text[:1] == gold) for text, gold in zip(completions, answer, strict=True)]


def accuracy(model, tokenizer) -> float:
    """Calls the model directly, to see whether the right letter is the likeliest of the letters."""
    rows = make_rows("grpo")
    logits = model(jnp.array([tokenizer.encode(row["prompt"]) for row in rows]))
    guesses = logits[:, -1, -len(LETTERS) :].argmax(-1).tolist()
    right = [LETTERS[guess] == row["answer"] for guess, row in zip(guesses, rows, strict=True)]
    return sum(right) / len(rows)


def train(method: str, model, tokenizer, **settings):
    """Trains the model in place."""
    config = tl.TrainingConfig(**{"batch_size": 32, "learning_rate": 3e-3} | settings)
    if method == "sft":
        learner = tl.SFTLearner(model, tokenizer, training_config=config)
    elif method == "dpo":
        learner = tl.DPOLearner(model, tokenizer, tl.DPOConfig(beta=0.5), config)
    else:
        cluster = tl.RLCluster(model, tokenizer)
        rollout_config = tl.RolloutConfig(max_tokens_to_generate=1)
        learner = tl.GRPOLearner(cluster, tl.GRPOConfig(), starts_right, config, rollout_config)
    return learner.train(make_rows(method))


def main(steps: int = 60):
    """Trains a fresh model with each method, on all devices."""
    tokenizer = make_tokenizer()
    for method in ("sft", "dpo", "grpo"):
        model = Transformer(len(tokenizer))
        before = accuracy(model, tokenizer)
        train(method, model, tokenizer, max_steps=steps, progress=False)
        print(f"{method}: {before:.0%} right before, {accuracy(model, tokenizer):.0%} after")


if __name__ == "__main__":
    jsonargparse.auto_cli(main, description=__doc__)
