"""Sorts the added tokens of a tokenizer by what they mean to its chat template."""

import re

from tunix_like.data.reasoning import REASONING_MARKERS
from tunix_like.models.hf.chat_template import ChatTemplate

# Special tokens that start or end a text, or stand for media, even if no template mentions them.
STRUCTURAL_TOKEN = re.compile(
    r"(begin|start|end).?of.?(text|sentence|turn|image)"
    r"|\b(bos|eos|eot|eom)(_id)?\b|\bim_(start|end)\b|^</?s>$|python_tag"
    r"|\b(vision|image|video|audio)_(start|end|pad)\b"
)
# These mean nothing to a chat model, so a user may have given them a meaning.
FREE_ROLES = ("sep_token", "cls_token", "mask_token")
THOUGHT_MARKERS = frozenset(marker for pair in REASONING_MARKERS for marker in pair)


class TemplateTokens:
    """The texts of the tokens that the user's messages must not turn into by accident.

    Attributes:
        special: All of the tokenizer's special tokens.
        control: The special tokens that the template writes, that have a role such as padding, or
            that start or end a text. Other special tokens, such as a user's, are ordinary words.
        tags: Added tokens such as `<tool_call>` that the template writes. They need not be special,
            and the model's own turns may hold them.
    """

    def __init__(self, template: ChatTemplate) -> None:
        tokenizer = template.tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        template_text = template.source_and_samples
        roles = tokenizer.special_tokens_map
        with_role = [text for role, text in roles.items() if role not in FREE_ROLES]

        self.special = {token.content for token in added_tokens if token.special}
        self.control = set(template.end_tokens)
        for text in self.special:
            if text in template_text or text in with_role or STRUCTURAL_TOKEN.search(text):
                self.control.add(text)
        self.tags = set()
        for token in added_tokens:
            if token.content.startswith(("<", "[")) and token.content in template_text:
                self.tags.add(token.content)
