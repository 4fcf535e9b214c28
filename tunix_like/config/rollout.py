"""The settings of sampling."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from tunix_like.config import checks
from tunix_like.errors import require


@dataclass(slots=True, kw_only=True)
class RolloutConfig:
    """Choose how completions are sampled.

    A model's own `generation_config.json` adds its stop ids, and changes nothing else.

    Args:
        max_tokens_to_generate: Cut a completion off after this many tokens.
        max_prompt_length: Refuse a prompt that has more tokens than this. The default is the room
            that the model's context leaves for it.
        temperature: Raise this for more varied samples, or set it to 0 for greedy decoding.
        top_k: Sample only among this many of the likeliest tokens. Leave it at 0 for no limit.
        top_p: Sample only among the likeliest tokens whose probabilities add up to this (nucleus
            sampling). Both 0 and 1 mean no limit.
        stop_token_ids: List token ids that end a completion, besides the model's own.
        stop_strings: List texts that end a completion. The text stays in the completion.
        chat_template_kwargs: Pass variables to the chat template, as in {"enable_thinking": false}.
        decode_batch_size: Limit how many completions are decoded at once. By default it is chosen
            to fit the device's memory.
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
        """Refuses any setting but `chat_template_kwargs`, for a job that samples nothing."""
        sampling_settings = {field.name for field in fields(self)} - {"chat_template_kwargs"}
        checks.unread(self, sampling_settings, reason)


@dataclass(slots=True, kw_only=True)
class HeldOutAnswers(RolloutConfig):
    """With --reward, the model answers each held-out row greedily, and the answers are scored."""

    # These fields get no flag.
    unused: ClassVar[tuple[str, ...]] = ("temperature", "top_k", "top_p")
