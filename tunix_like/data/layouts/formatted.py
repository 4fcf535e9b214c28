"""Tells a prompt that a chat template has already formatted from a plain one.

No tokenizer is known while rows are read, so this goes by what control tokens usually look like.
"""

import re

from tunix_like.data.layouts.transcripts import is_transcript

CONTROL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>"  # <|im_start|>, and DeepSeek's tokens with full-width bars
    r"|\[\|\w{1,40}\|\]"  # [|user|]
    r"|\[(?:/?INST|/?SYSTEM_PROMPT|AVAILABLE_TOOLS|gMASK)\]"
    r"|<(?:s|bos|BOS_TOKEN|<SYS>|start_of_turn|extra_id_\d|SPECIAL_\d+)>"
)
# A prompt's last control token, followed at most by the assistant's name and an opened thought.
ANSWER_HEADER = re.compile(
    rf"(?:{CONTROL_TOKEN.pattern})(?:assistant|model)?\s*(?:<think>\s*(?:</think>)?)?\Z",
    re.IGNORECASE,
)
# How templates without control tokens, such as Alpaca's and Vicuna's, ask for the answer.
ANSWER_CUE = re.compile(r"(?:### ?(?:Response|Assistant):?|\bAssistant:)\Z", re.IGNORECASE)
# A header or a cue is looked for among this many characters at the end of the prompt.
MAX_ENDING_LENGTH = 100


def is_formatted(prompt: object) -> bool:
    """Returns whether a text opens with a control token, or ends by asking for the answer."""
    if not isinstance(prompt, str):
        return False
    text = prompt.strip()
    if CONTROL_TOKEN.match(text):
        return True
    ending = text[-MAX_ENDING_LENGTH:]
    if ANSWER_HEADER.search(ending):
        # A single control token at the end is more likely the subject of a question.
        return len(CONTROL_TOKEN.findall(text)) > 1
    return ANSWER_CUE.search(ending) is not None and not is_transcript(prompt)
