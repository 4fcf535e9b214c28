"""Prompts in, completions out."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunix_like import profiling
from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec, Prompt
from tunix_like.data.columns import prompt_of
from tunix_like.data.messages import conversation
from tunix_like.data.rows import LocatedRow, blaming
from tunix_like.errors import UserError, require
from tunix_like.generate.engine import Engine
from tunix_like.generate.protocol import Request, Sample, derive_seed
from tunix_like.models import placement
from tunix_like.models.decoder import Decoder
from tunix_like.models.hf.folder import Tokenizer
from tunix_like.models.snapshot import Binding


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
    pass


class Prompter:
    """The text side of sampling for one model and config: encodes and checks prompts, and decodes samples."""

    def __init__(self, model: Decoder, codec: ChatCodec, config: RolloutConfig) -> None:
        model.require_language_head()
        self.codec, self.spec = codec, model.spec
        absent = [i for i in config.stop_token_ids if not 0 <= i < model.spec.vocab_size]
        require(
            not absent,
            f"stop_token_ids has {absent}, but the model's ids end at {model.spec.vocab_size - 1}.",
        )
        self._end_ids = model.source.stop_ids | codec.stop_ids
        self.config = dataclasses.replace(
            config, stop_token_ids=sorted({*config.stop_token_ids, *self._end_ids})
        )

    def encode(self, prompt: Prompt, tools: Sequence[Any] | None = None) -> list[int]:
        return self._checked(self.codec.encode_prompt(prompt, tools))

    def _checked(self, ids: list[int]) -> list[int]:
        config = self.config
        require(ids, "The prompt has no tokens.")
        if len(ids) > (config.max_prompt_length or len(ids)):
            raise PromptTooLong(
                f"The prompt has {len(ids)} tokens, but max_prompt_length is {config.max_prompt_length}."
            )
        if len(ids) + config.max_tokens_to_generate > self.spec.max_positions:
            raise PromptTooLong(
                f"The prompt's {len(ids)} tokens and max_tokens_to_generate={config.max_tokens_to_generate} "
                f"pass the model's context of {self.spec.max_positions}."
            )
        require(
            max(ids) < self.spec.vocab_size,
            f"The prompt has token {max(ids)}, for which the model has no embedding.",
        )
        return ids

    def encode_rows(self, rows: Sequence[LocatedRow]) -> list[list[int]]:
        """The prompt of each row. An error names the row."""
        texts = []
        for row in rows:
            with blaming(row.where):
                texts.append(self.codec.prompt_text(prompt_of(row), row.get("tools")))
        prompts = self.codec.encode_prompts(texts)
        for row, ids in zip(rows, prompts, strict=True):
            with blaming(row.where):
                self._checked(ids)
        return prompts

    def without_end(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self._end_ids else tokens

    def complete(self, sample: Sample) -> Completion:
        return Completion.of(
            sample, self._cut_at_stop(self.codec.decode(self.without_end(sample.tokens)))
        )

    def texts(self, samples: Sequence[Sample]) -> list[str]:
        """The text that `complete` would give each sample."""
        decoded = self.codec.decode_all([self.without_end(sample.tokens) for sample in samples])
        return [self._cut_at_stop(text) for text in decoded]

    def _cut_at_stop(self, text: str) -> str:
        ends = [text.index(stop) + len(stop) for stop in self.config.stop_strings if stop in text]
        return text[: min(ends, default=None)]


class Sampler:
    """Samples from a model's current weights. Each call draws afresh; the same `seed` repeats the whole series."""

    def __init__(self, model: Decoder, tokenizer: Tokenizer, *, seed: int = 0) -> None:
        self._binding, self._codec, self._seed = Binding(model), ChatCodec(tokenizer), seed
        self._calls = 0

    @profiling.phase("rollout")
    def generate(
        self,
        prompts: Sequence[Prompt],
        config: RolloutConfig | None = None,
        *,
        tools: Sequence[Any] = (),
    ) -> list[Completion]:
        """One completion a prompt. A prompt that is given several times is prefilled once.

        `tools` has, for each prompt, the schemas for its chat template or None.
        """
        require(len(tools) in (0, len(prompts)), "`tools` needs an entry for each prompt.")
        require(not isinstance(prompts, str), "Give a list of prompts, even for one.")
        config = config or RolloutConfig()
        prompter = Prompter(
            self._binding.model, self._codec.using(config.chat_template_kwargs), config
        )
        places: dict[tuple[int, ...], list[int]] = {}
        for i, prompt in enumerate(prompts):
            with blaming(f"Prompt {i + 1}"):
                ids = prompter.encode(
                    conversation(prompt, "prompt") if isinstance(prompt, list) else prompt,
                    tools[i] if tools else None,
                )
            places.setdefault(tuple(ids), []).append(i)
        requests = [
            Request(ids, [derive_seed(self._seed, self._calls, i) for i in at])
            for ids, at in places.items()
        ]
        self._calls += 1
        engine = Engine(self._codec)
        engine.update_weights(
            placement.Mover().to(
                self._binding.for_inference(), placement.decoding_mesh(self._binding.model)
            )
        )
        results = zip(places.values(), engine.generate(requests, prompter.config), strict=True)
        samples = {i: sample for at, drawn in results for i, sample in zip(at, drawn, strict=True)}
        in_order = [samples[i] for i in range(len(samples))]
        return list(map(Completion.of, in_order, prompter.texts(in_order)))
