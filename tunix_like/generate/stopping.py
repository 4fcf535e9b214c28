"""Decides when a completion ends: at a stop token, a stop string or the token limit."""

import bisect

from tunix_like.config.rollout import RolloutConfig
from tunix_like.data.chat.codec import ChatCodec
from tunix_like.generate.slots import PendingSample


def extend(
    sample: PendingSample,
    tokens: list[int],
    log_probs: list[float],
    config: RolloutConfig,
    codec: ChatCodec,
) -> None:
    """Appends new tokens to a sample, cuts it at a stop string, and marks it if it has ended."""
    checked = len(sample.tokens)
    sample.tokens += tokens
    sample.log_probs += log_probs
    end = _end_of_stop_string(sample.tokens, checked, config.stop_strings, codec)
    if end is not None:
        del sample.tokens[end:]
        del sample.log_probs[end:]
    if end is not None or sample.tokens[-1] in config.stop_token_ids:
        sample.finish_reason = "stop"
    elif len(sample.tokens) >= config.max_tokens_to_generate:
        sample.finish_reason = "length"


def _end_of_stop_string(
    tokens: list[int], checked: int, stop_strings: list[str], codec: ChatCodec
) -> int | None:
    """Returns the fewest tokens whose text holds a stop string. The first `checked` hold none."""
    if not stop_strings:
        return None
    # A token is at least a byte. One more is decoded, since the first may lose its leading space.
    longest = max(len(text.encode()) for text in stop_strings)
    start = max(checked - longest - 1, 0)

    def holds_stop_string(end: int) -> bool:
        text = codec.decode(tokens[start:end], keep_control=True)
        return any(stop in text for stop in stop_strings)

    if not holds_stop_string(len(tokens)):
        return None
    return bisect.bisect_left(range(len(tokens)), True, lo=checked + 1, key=holds_stop_string)
