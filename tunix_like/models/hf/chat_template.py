"""Renders a tokenizer's chat template, and finds the tokens with which it ends a model's turn."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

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

# Rendered in place of a piece of text, this shows where a template puts that text. Unicode sets the
# code point aside for a program's internal use.
MARK = "\ufdd2"
QUESTION: Message = {"role": "user", "content": "?"}
# Recipes give this variable to every model, so it is allowed even if the template never reads it.
THINKING_SWITCH = "enable_thinking"


class ChatTemplate:
    """A tokenizer's chat template with its fallbacks, and values for the template's variables.

    Attributes:
        tokenizer: The tokenizer whose template it is.
        variables: The user's `chat_template_kwargs`.
        source: The Jinja of all of the tokenizer's templates, joined.
    """

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, object] | None = None) -> None:
        self.tokenizer = tokenizer
        self.variables = dict(variables or {})
        templates = exported_template(tokenizer) or {}
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        self.source = "\n".join(self._templates.values())
        for name in self.variables:
            self._require_template_reads(name)

    def _require_template_reads(self, variable: str) -> None:
        if variable == THINKING_SWITCH or variable in _names_in(self.source):
            return
        known_names = [THINKING_SWITCH, *_names_in(self.source)]
        close_names = difflib.get_close_matches(str(variable), known_names, n=1, cutoff=0.7)
        remedy = f"Did you mean {close_names[0]!r}?" if close_names else "Remove it."
        raise UserError(
            f"chat_template_kwargs has {variable!r}, which the chat template never reads. {remedy}"
        )

    def render(
        self, messages: Sequence[Message], tools: Sequence[object] | None = None, **options: object
    ) -> str:
        """Returns the text of a conversation. `options` are passed on to `apply_chat_template`."""
        require(
            self._templates,
            "The tokenizer has no chat template. Give the model one with --chat_template default "
            '(chat_template="default" in tl.load), or give prompts as strings.',
        )
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        require(
            name in self._templates,
            "The tokenizer has several chat templates, and none is named 'default'.",
        )
        arguments = self.variables | options
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, chat_template=self._templates[name], tokenize=False, **arguments
            )
        except TEMPLATE_ERRORS as error:
            raise UserError(f"The model's chat template refuses these messages: {error}") from error

    def probe(
        self, messages: Sequence[Message], tools: Sequence[object] | None = None, **options: object
    ) -> str:
        """Renders as `render` does, but returns "" if there is no template or it refuses."""
        try:
            return self.render(messages, tools, **options)
        except UserError:
            return ""

    @functools.cached_property
    def source_and_samples(self) -> str:
        """The template's source and samples of its output, since it may assemble a token."""
        system = {"role": "system", "content": "?"}
        answer = {"role": "assistant", "content": "?"}
        call = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", "?")]}
        result = {"role": "tool", "name": "probe", "tool_call_id": "call00000", "content": "?"}
        chat = self.probe([system, QUESTION, answer, QUESTION], add_generation_prompt=True)
        tool_use = self.probe([QUESTION, call, result, answer], [probe_tool("probe")])
        return self.source + chat + tool_use

    @functools.cached_property
    def after_answer(self) -> str:
        """All that the template writes after the text of a conversation's last answer."""
        answer = {"role": "assistant", "content": MARK}
        return self.probe([QUESTION, answer]).partition(MARK)[2]

    def _after_tool_call(self) -> str:
        """Returns all that the template writes after the argument of a final tool call."""
        call = {"role": "assistant", "content": "", "tool_calls": [probe_call("probe", MARK)]}
        return self.probe([QUESTION, call], [probe_tool("probe")]).partition(MARK)[2]

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end a turn: the tokenizer's EOS, an answer's end and a tool call's."""
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        special_tokens = [token.content for token in added_tokens if token.special]
        end_tokens = [self.tokenizer.eos_token] if self.tokenizer.eos_token else []

        # Phi-3 writes an end of turn and then an end of text. A model stops at the first.
        first_special = any_of(special_tokens).search(self.after_answer)
        if first_special:
            end_tokens.append(first_special[0])
        elif self.after_answer.strip() in {token.content for token in added_tokens}:
            end_tokens.append(self.after_answer.strip())

        after_call = self._after_tool_call().rstrip()
        if not any_of(end_tokens).search(after_call):
            end_tokens += [token for token in special_tokens if after_call.endswith(token)]
        return list(dict.fromkeys(end_tokens))  # without repeats, in order

    @property
    def end_ids(self) -> list[int]:
        """The ids of `end_tokens`, sorted."""
        return sorted(self.tokenizer.convert_tokens_to_ids(self.end_tokens))


def turn_end_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids with which training teaches a model to end its turn.

    Generation must stop at each of them.
    """
    return ChatTemplate(tokenizer).end_ids


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of `texts`, and the longest where several would."""
    longest_first = sorted(texts, key=len, reverse=True)
    matches_nothing = "(?!)"
    return re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)


@functools.lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    """Returns the names in a template's code, but for attributes. Its variables are among them."""
    try:
        tokens = list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The model's chat template is not valid Jinja: {error}") from error
    names = set()
    for (_, _, previous_text), (_, kind, text) in itertools.pairwise(tokens):
        if kind == "name" and previous_text != ".":
            names.add(text)
    return frozenset(names)
