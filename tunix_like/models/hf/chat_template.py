"""Renders a tokenizer's chat template, and finds the tokens with which it ends an assistant's turn."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from tunix_like.errors import UserError, require
from tunix_like.models.hf.chat_fallbacks import (
    TEMPLATE_ERRORS,
    Message,
    exported_template,
    probe_call,
    probe_tool,
)
from tunix_like.models.hf.folder import Tokenizer

# Unicode sets this code point aside for a program's internal use. It shows where a template puts a piece of text.
MARK = "\ufdd2"
QUESTION: Message = {"role": "user", "content": "?"}
# Recipes give this variable to every model. A template without thinking has nothing to turn on or off.
THINKING_SWITCH = "enable_thinking"


class ChatTemplate:
    """A tokenizer's chat template with its fallbacks, and values for the template's variables."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.variables = dict(variables or {})
        templates = exported_template(tokenizer) or {}
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        self.source = "\n".join(self._templates.values())
        for name in self.variables:
            self._require_read(name)

    def _require_read(self, variable: str) -> None:
        if variable == THINKING_SWITCH or variable in _names_in(self.source):
            return
        close = difflib.get_close_matches(
            str(variable), [THINKING_SWITCH, *_names_in(self.source)], n=1, cutoff=0.7
        )
        remedy = f"Did you mean {close[0]!r}?" if close else "Remove it."
        raise UserError(
            f"chat_template_kwargs has {variable!r}, which the chat template never reads. {remedy}"
        )

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] | None = None, **options: Any
    ) -> str:
        """What `apply_chat_template` gives, with `options` passed on to it."""
        require(
            self._templates,
            "The tokenizer has no chat template. Give prompts as strings, or save a Jinja template as "
            "chat_template.jinja in the model's folder. In Python, you can set tokenizer.chat_template instead.",
        )
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        require(
            name in self._templates,
            "The tokenizer has several chat templates, and none is named 'default'.",
        )
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self._templates[name],
                tokenize=False,
                **self.variables | options,
            )
        except TEMPLATE_ERRORS as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error

    def probe(
        self, messages: Sequence[Message], tools: Sequence[Any] | None = None, **options: Any
    ) -> str:
        """As `render`, but the text is empty if there is no template or it refuses the messages."""
        try:
            return self.render(messages, tools, **options)
        except UserError:
            return ""

    @functools.cached_property
    def after_answer(self) -> str:
        """All that the template writes after the text of a conversation's last answer."""
        return self.probe([QUESTION, {"role": "assistant", "content": MARK}]).partition(MARK)[2]

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end a turn: that of an answer, that of a tool call, and the tokenizer's end token."""
        added = self.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        ends = [self.tokenizer.eos_token] if self.tokenizer.eos_token else []
        # Phi-3 writes an end of turn and then an end of text. A model stops at the first.
        if first := any_of(special).search(self.after_answer):
            ends.append(first[0])
        elif self.after_answer.strip() in {token.content for token in added}:
            ends.append(self.after_answer.strip())
        calling = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", MARK)]}
        after_call = (
            self.probe([QUESTION, calling], [probe_tool("probe")]).partition(MARK)[2].rstrip()
        )
        if not any_of(ends).search(after_call):
            ends += [token for token in special if after_call.endswith(token)]
        return list(dict.fromkeys(ends))

    @property
    def end_ids(self) -> list[int]:
        return sorted(self.tokenizer.convert_tokens_to_ids(self.end_tokens))


def turn_end_ids(tokenizer: Tokenizer) -> list[int]:
    """Every token with which training teaches a model to end its turn. Generation must stop at each of them."""
    return ChatTemplate(tokenizer).end_ids


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `texts` at a place, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


@functools.lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    """The names in a template's code, but for attributes. All the variables that it reads are among them."""
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The model's chat template is not valid Jinja: {error}") from error
    return frozenset(
        text
        for (_, before), (kind, text) in itertools.pairwise(tokens)
        if kind == "name" and before != "."
    )
