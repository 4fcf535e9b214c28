"""Extends a chat template that would refuse tools or system text or, worse, leave them out.

Each fallback is Jinja that rewrites `messages` before the model's own template reads them.
Training, sampling and the export all use the extended template, so a server renders what was
trained.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from tunix_like.models.hf import fallback_templates
from tunix_like.models.hf.folder import JsonObject, Tokenizer

Message = Mapping[str, Any]

# What a template raises when it can't render a conversation.
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError)

# Of a tokenizer's named templates, these are the two that transformers chooses between by itself.
AUTOMATIC_TEMPLATES = ("default", "tool_use")

# A template that prints today's date gets Llama 3's default date instead, so that a prompt has the
# same tokens on any day.
TODAYS_DATE_CALL = re.compile(r"strftime_now\(\s*([\"'])(?P<format>.*?)\1\s*\)")
FIXED_DATE = datetime.datetime(2024, 7, 26)

# Mistral's templates accept only tool call ids of nine characters.
NINE_CHARACTER_ID = "call00000"

USER_MESSAGE: Message = {"role": "user", "content": "?"}


def exported_template(tokenizer: Tokenizer) -> str | dict[str, str] | None:
    """Returns the chat template that training and sampling use, or a dict of them by name.

    That is the tokenizer's own, with the fallbacks that it needs and a fixed date in place of
    today's. A template that was exported before needs neither, so it comes back unchanged.
    """
    original = tokenizer.chat_template
    if isinstance(original, dict):
        templates = {}
        for name, template in original.items():
            if name in AUTOMATIC_TEMPLATES:
                template = _with_fallbacks(tokenizer, template)
            templates[name] = _with_fixed_date(template)
        return templates
    if not original:
        return None
    return _with_fixed_date(_with_fallbacks(tokenizer, original))


def probe_tool(name: str) -> JsonObject:
    """Returns the schema of a tool with one argument, `key`, to test a template with."""
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "?"}},
        "required": ["key"],
    }
    return {
        "type": "function",
        "function": {"name": name, "description": "?", "parameters": parameters},
    }


def probe_call(name: str, value: str, call_id: str = NINE_CHARACTER_ID) -> JsonObject:
    """Returns a call of a `probe_tool`, with `value` as its argument."""
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": {"key": value}},
    }


def _with_fixed_date(template: str) -> str:
    return TODAYS_DATE_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call["format"])), template)


@dataclass(frozen=True)
class _TemplateProbe:
    """Finds what a template lacks by rendering small conversations and looking for their words."""

    tokenizer: Tokenizer
    template: str

    def render(self, messages: Sequence[Message], tools: list[JsonObject] | None = None) -> str:
        """Returns the rendered prompt, or an empty string if the template refuses the messages."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=True,
            )
        except TEMPLATE_ERRORS:
            return ""

    def shows_tools(self, call_id: str) -> bool:
        """Returns whether a tool's schema, a call with this id and its result all appear."""
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [probe_call("called", "probe_argument", call_id)],
        }
        result = {
            "role": "tool",
            "name": "called",
            "tool_call_id": call_id,
            "content": "probe_result",
        }
        tools = [probe_tool("called"), probe_tool("probe_schema")]
        text = self.render([USER_MESSAGE, call, result], tools)
        return all(word in text for word in ("probe_schema", "probe_argument", "probe_result"))

    def tool_fallback(self) -> str:
        """Returns the Jinja that the template needs for tools, if any."""
        if not self.shows_tools(NINE_CHARACTER_ID):
            return fallback_templates.INLINE_TOOLS
        if not self.shows_tools("call_of_another_length"):
            return fallback_templates.SHORTEN_CALL_IDS
        return ""

    def system_fallback(self, tools: list[JsonObject] | None) -> str:
        """Returns the Jinja that the template needs for system messages, if any."""
        first = {"role": "system", "content": "probe_first"}
        if "probe_first" not in self.render([first, USER_MESSAGE], tools):
            return fallback_templates.FOLD_SYSTEM.replace("FIRST", "0")

        answer = {"role": "assistant", "content": "!"}
        later = {"role": "system", "content": "probe_later"}
        text = self.render([first, USER_MESSAGE, answer, later, USER_MESSAGE], tools)
        shows_both = "probe_first" in text and "probe_later" in text
        if text and not shows_both:  # it drops one of them without an error
            return fallback_templates.FOLD_SYSTEM.replace("FIRST", "1")
        return ""


def _with_fallbacks(tokenizer: Tokenizer, template: str) -> str:
    """Returns the template, after the fallbacks that it needs."""
    probe = _TemplateProbe(tokenizer, template)
    required_tools = None
    if not probe.render([USER_MESSAGE]):
        # Some templates can't render anything without tools.
        required_tools = [probe_tool("called")]
        if not probe.render([USER_MESSAGE], required_tools):
            return template  # it needs a variable of its own, so it can't be probed

    fallbacks = probe.tool_fallback() + probe.system_fallback(required_tools)
    if not fallbacks:
        return template
    return fallback_templates.TEXT_MACRO + fallbacks + template
