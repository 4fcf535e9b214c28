"""Settings of sampling."""

from dataclasses import dataclass, field, fields
from typing import Any

from tunix_like.config import checks
from tunix_like.errors import require


@dataclass(slots=True, kw_only=True)
class RolloutConfig:
    """How completions are sampled. A model's own `generation_config.json` adds stop ids and nothing else.

    Args:
        max_tokens_to_generate: The most tokens in one completion.
        max_prompt_length: A longer prompt is an error. The default is what the model's context leaves.
        temperature: 0 is greedy.
        top_k: Sample among the k likeliest tokens. 0 is off.
        top_p: Sample among the fewest likeliest tokens whose probabilities reach this sum. 0 and 1 are off.
        stop_token_ids: Ids that end a completion, besides the model's own.
        stop_strings: Texts that end a completion. The text is kept.
        chat_template_kwargs: Variables for the chat template, such as {"enable_thinking": false}.
        decode_batch_size: The most completions decoded at once. The default fits the device's memory.
    """

    max_tokens_to_generate: int = 256
    max_prompt_length: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    stop_token_ids: list[int] = field(default_factory=list)
    stop_strings: list[str] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    decode_batch_size: int | None = None

    def __post_init__(self) -> None:
        checks.at_least(self, 1, "max_tokens_to_generate", "max_prompt_length", "decode_batch_size")
        checks.at_least(self, 0, "temperature", "top_k")
        checks.share(self, "top_p")
        require(
            not isinstance(self.stop_strings, str) and all(self.stop_strings),
            f"stop_strings must be a list of non-empty strings, but is {self.stop_strings!r}.",
        )

    def refuse_sampling_settings(self, reason: str) -> None:
        """For a job that samples nothing, and so reads only the template's variables."""
        checks.unread(
            self, {field.name for field in fields(self)} - {"chat_template_kwargs"}, reason
        )
