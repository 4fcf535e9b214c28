"""Turns prompts into token ids and samples into text, and joins the two in `Sampler`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flax import nnx

from tunix_like import profiling
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat import default_template
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.columns import prompt_of
from tunix_like.data.messages import conversation
from tunix_like.data.rows import LocatedRow, blaming
from tunix_like.errors import UserError, require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, Sample, derive_seed
from tunix_like.models import copies, vocabulary
from tunix_like.models.decoding_mesh import decoding_mesh
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.language_model import LanguageModel
from tunix_like.models.own_model import as_language_model


@dataclass(frozen=True)
class Completion(Sample):
    """A sample with its text, which ends at the stop string, if there was one.

    The text has none of the template's control tokens, but it keeps the markers around a thought.
    """

    text: str

    @classmethod
    def of(cls, sample: Sample, text: str) -> "Completion":
        return cls(sample.tokens, sample.log_probs, sample.finish_reason, text)


class PromptTooLong(UserError):
    """A prompt passes `max_prompt_length`, or leaves no room in the context for its completion."""


class Prompter:
    """The text side of sampling for one model: it encodes and checks prompts, and decodes samples.

    Attributes:
        config: The given settings, with the model's and the template's stop tokens added.
    """

    def __init__(self, model: LanguageModel, codec: ChatCodec, config: RolloutConfig) -> None:
        model.require_language_head()
        unknown = [i for i in config.stop_token_ids if not 0 <= i < model.vocab_size]
        require(
            not unknown,
            f"stop_token_ids has {unknown}, but the model's ids end at {model.vocab_size - 1}.",
        )
        self.codec = codec
        self.max_positions = model.max_positions
        self.vocab_size = model.vocab_size
        self._end_ids = model.source.stop_ids | codec.stop_ids
        stop_ids = sorted({*config.stop_token_ids, *self._end_ids})
        self.config = dataclasses.replace(config, stop_token_ids=stop_ids)

    def encode(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> list[int]:
        ids = self.codec.encode_prompt(prompt, tools)
        self._check(ids)
        return ids

    def encode_rows(self, rows: Sequence[LocatedRow]) -> list[list[int]]:
        """Returns the prompt of each row. An error names the row."""
        texts = []
        for row in rows:
            with blaming(row.where):
                texts.append(self.codec.prompt_text(prompt_of(row), row.get("tools")))
        prompts = self.codec.encode_prompts(texts)
        for row, ids in zip(rows, prompts, strict=True):
            with blaming(row.where):
                self._check(ids)
        return prompts

    def without_end(self, tokens: list[int]) -> list[int]:
        """Returns the tokens without the one that ended the turn, if there is one."""
        return tokens[:-1] if tokens and tokens[-1] in self._end_ids else tokens

    def complete(self, sample: Sample) -> Completion:
        text = self.codec.decode(self.without_end(sample.tokens))
        return Completion.of(sample, self._cut_at_stop_string(text))

    def texts(self, samples: Sequence[Sample]) -> list[str]:
        """Returns the text that `complete` would give each sample, but decodes them at once."""
        decoded = self.codec.decode_all([self.without_end(sample.tokens) for sample in samples])
        return [self._cut_at_stop_string(text) for text in decoded]

    def _check(self, ids: list[int]) -> None:
        config = self.config
        require(ids, "The prompt has no tokens.")
        if config.max_prompt_length and len(ids) > config.max_prompt_length:
            raise PromptTooLong(
                f"The prompt has {len(ids)} tokens, "
                f"but max_prompt_length is {config.max_prompt_length}."
            )
        if len(ids) + config.max_tokens_to_generate > self.max_positions:
            raise PromptTooLong(
                f"The prompt's {len(ids)} tokens and "
                f"max_tokens_to_generate={config.max_tokens_to_generate} "
                f"pass the model's context of {self.max_positions}."
            )
        require(
            max(ids) < self.vocab_size,
            f"The prompt has token {max(ids)}, for which the model has no embedding. "
            "Name it in added_tokens (--added_tokens) to give it one.",
        )

    def _cut_at_stop_string(self, text: str) -> str:
        ends = [text.index(stop) + len(stop) for stop in self.config.stop_strings if stop in text]
        return text[: min(ends)] if ends else text


class Sampler:
    """Samples from a model's current weights.

    Each call draws afresh, and the same `seed` repeats the whole series of calls.
    """

    def __init__(self, model: nnx.Module, tokenizer: Tokenizer, *, seed: int = 0) -> None:
        self._model = as_language_model(model, tokenizer)
        vocabulary.fit(model, tokenizer)
        self._codec = ChatCodec(tokenizer)
        self._seed = seed
        self._calls = 0

    @profiling.phase("rollout")
    def generate(
        self,
        prompts: Sequence[Prompt],
        config: RolloutConfig | None = None,
        *,
        tools: Sequence[Any] = (),
    ) -> list[Completion]:
        """Returns one completion for each prompt. A prompt given several times is prefilled once.

        Args:
            tools: For each prompt, the schemas for its chat template, or None.
        """
        require(len(tools) in (0, len(prompts)), "`tools` needs an entry for each prompt.")
        require(not isinstance(prompts, str), "Give a list of prompts, even for one.")
        config = config or RolloutConfig()
        tokenizer = self._codec.tokenizer
        if not tokenizer.chat_template and any(isinstance(prompt, list) for prompt in prompts):
            self._codec = ChatCodec(default_template.with_template(tokenizer))
        prompter = Prompter(
            self._model, self._codec.with_template_kwargs(config.chat_template_kwargs), config
        )

        indices_of_prompt: dict[tuple[int, ...], list[int]] = {}
        for i, prompt in enumerate(prompts):
            with blaming(f"Prompt {i + 1}"):
                if isinstance(prompt, list):
                    prompt = conversation(prompt, "prompt")
                ids = prompter.encode(prompt, tools[i] if tools else None)
            indices_of_prompt.setdefault(tuple(ids), []).append(i)
        requests = [
            Request(ids, [derive_seed(self._seed, self._calls, i) for i in indices])
            for ids, indices in indices_of_prompt.items()
        ]
        self._calls += 1

        engine = Engine(self._codec)
        model = copies.in_compute_dtype(self._model)
        engine.update_weights(copies.on_mesh(model, decoding_mesh(model)))
        groups = engine.generate(requests, prompter.config)
        sample_of: dict[int, Sample] = {}
        for indices, group in zip(indices_of_prompt.values(), groups, strict=True):
            sample_of.update(zip(indices, group, strict=True))
        samples = [sample_of[i] for i in range(len(prompts))]
        return list(map(Completion.of, samples, prompter.texts(samples)))
