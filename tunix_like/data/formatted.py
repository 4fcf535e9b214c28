"""Tells a prompt that a template has already formatted from a plain one. No tokenizer is known as rows are read."""

import re
from typing import Any

from tunix_like.data import transcripts

# The shapes that models' makers give their control tokens. DeepSeek's bars have full width.
CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>|\[\|\w{1,40}\|\]|\[(?:/?INST|/?SYSTEM_PROMPT|AVAILABLE_TOOLS|gMASK)\]"
    r"|<(?:s|bos|BOS_TOKEN|<SYS>|start_of_turn|extra_id_\d|SPECIAL_\d+)>"
)
# What follows the last control token of a prompt: at most the assistant's name, and the start of a thought.
ANSWER_HEADER = re.compile(
    rf"(?:{CONTROL_TOKEN.pattern})(?:assistant|model)?\s*(?:<think>\s*(?:</think>)?)?\Z", re.I
)
# How templates without control tokens, such as Alpaca's and Vicuna's, ask for the answer.
ANSWER_CUE = re.compile(r"(?:### ?(?:Response|Assistant):?|\bAssistant:)\Z", re.IGNORECASE)
LONGEST_ENDING = 100


def is_formatted(prompt: Any) -> bool:
    """Whether a text opens with a control token, or ends as a template asks for an answer. A mention is neither."""
    if not isinstance(prompt, str):
        return False
    text = prompt.strip()
    ending = text[-LONGEST_ENDING:]
    if CONTROL_TOKEN.match(text):
        return True
    if ANSWER_HEADER.search(ending):
        return len(CONTROL_TOKEN.findall(text)) > 1
    return bool(ANSWER_CUE.search(ending)) and not transcripts.is_transcript(prompt)
