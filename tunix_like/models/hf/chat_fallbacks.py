"""Extends a chat template that would refuse tools or system text or, worse, leave them out.

Each fallback is Jinja that rewrites `messages` before the model's own template reads them. Training, sampling and the
export all use the extended template, so a server renders what was trained.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from tunix_like.models.hf.folder import Tokenizer

Message = Mapping[str, Any]

# What a template raises when it can't render a conversation.
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError)

# Templates that print today's date get Llama 3's own fallback, so that a prompt has the same tokens on any day.
TODAY = re.compile(r"strftime_now\(\s*([\"'])(.*?)\1\s*\)")
FIXED_DATE = datetime.datetime(2024, 7, 26)

# llama.cpp must be able to run this Jinja too. It has no `dict()`, and its `selectattr` needs a value to compare with.
TEXT_MACRO = r"""
{%- macro fallback_text(content) %}
    {%- if content is string %}{{- content }}
    {%- elif content %}{{- content | map(attribute='text') | join('') }}
    {%- endif %}
{%- endmacro %}
"""

INLINE_TOOLS = r"""
{#- Tool schemas, calls and results become text, in the Hermes format. #}
{%- set fallback = namespace(needed=false, messages=[], parts=[]) %}
{%- for message in messages if message['role'] == 'tool' or 'tool_calls' in message %}
    {%- set fallback.needed = true %}
{%- endfor %}
{%- if tools or fallback.needed %}
    {%- for message in messages %}
        {%- if message['role'] == 'tool' %}
            {%- set result = '<tool_response>\n' ~ fallback_text(message['content']) ~ '\n</tool_response>' %}
            {%- set fallback.parts = fallback.parts + [result] %}
            {%- if loop.last or messages[loop.index0 + 1]['role'] != 'tool' %}
                {%- set results = {'role': 'user', 'content': fallback.parts | join('\n')} %}
                {%- set fallback.messages = fallback.messages + [results] %}
                {%- set fallback.parts = [] %}
            {%- endif %}
        {%- elif message['tool_calls'] %}
            {%- set fallback.parts = [fallback_text(message['content'])] if message['content'] else [] %}
            {%- for call in message['tool_calls'] %}
                {%- set given = call['function']['arguments'] %}
                {%- set arguments = given if given is string else given | tojson %}
                {%- set json = '{"name": ' ~ call['function']['name'] | tojson ~ ', "arguments": ' ~ arguments ~ '}' %}
                {%- set fallback.parts = fallback.parts + ['<tool_call>\n' ~ json ~ '\n</tool_call>'] %}
            {%- endfor %}
            {%- set text = fallback.parts | join('\n') %}
            {%- set calls = {'role': 'assistant', 'content': text} %}
            {%- if message['reasoning_content'] %}
                {%- set calls = {'role': 'assistant', 'content': text,
                                 'reasoning_content': message['reasoning_content']} %}
            {%- endif %}
            {%- set fallback.messages = fallback.messages + [calls] %}
            {%- set fallback.parts = [] %}
        {%- else %}
            {%- set fallback.messages = fallback.messages + [message] %}
        {%- endif %}
    {%- endfor %}
    {%- if tools %}
        {%- set fallback.system = 'You can call these tools:\n<tools>\n' %}
        {%- for tool in tools %}
            {%- set fallback.system = fallback.system ~ tool | tojson ~ '\n' %}
        {%- endfor %}
        {%- set fallback.system = fallback.system ~ '</tools>\nTo call one, write:\n'
            ~ '<tool_call>\n{"name": ..., "arguments": {...}' ~ '}\n</tool_call>' %}
        {%- if messages[0]['role'] == 'system' %}
            {%- set fallback.system = fallback_text(messages[0]['content']) ~ '\n\n' ~ fallback.system %}
            {%- set fallback.messages = fallback.messages[1:] %}
        {%- endif %}
        {%- set fallback.messages = [{'role': 'system', 'content': fallback.system}] + fallback.messages %}
    {%- endif %}
    {%- set messages = fallback.messages %}
    {%- set tools = none %}
{%- endif %}
"""

SHORTEN_CALL_IDS = r"""
{#- A tool call's id that does not have nine characters is replaced by one that does. #}
{%- set fallback = namespace(needed=false, messages=[], calls=[], renamed=[]) %}
{%- for message in messages if 'tool_calls' in message %}
    {%- set fallback.needed = true %}
{%- endfor %}
{%- if fallback.needed %}
    {%- for message in messages %}
        {%- if message['tool_calls'] %}
            {%- set fallback.calls = [] %}
            {%- set fallback.renamed = [] %}
            {%- set position = ('000' ~ loop.index0)[-4:] %}
            {%- for call in message['tool_calls'] %}
                {%- set id = call['id'] if call['id'] | length == 9 else 'id' ~ position ~ ('00' ~ loop.index0)[-3:] %}
                {%- set renamed = {'id': id, 'type': 'function', 'function': call['function']} %}
                {%- set fallback.calls = fallback.calls + [renamed] %}
                {%- set fallback.renamed = fallback.renamed + [[call['id'], id]] %}
            {%- endfor %}
            {%- set fallback.message = {'role': 'assistant', 'content': message['content'] or '',
                                        'tool_calls': fallback.calls} %}
            {%- if message['reasoning_content'] %}
                {%- set fallback.message = {'role': 'assistant', 'content': message['content'] or '',
                                            'tool_calls': fallback.calls,
                                            'reasoning_content': message['reasoning_content']} %}
            {%- endif %}
        {%- else %}
            {%- set fallback.message = message %}
            {%- for ids in fallback.renamed if message['role'] == 'tool' and ids[0] == message['tool_call_id'] %}
                {%- set fallback.message = {'role': 'tool', 'name': message['name'] or '',
                                            'content': message['content'], 'tool_call_id': ids[1]} %}
            {%- endfor %}
        {%- endif %}
        {%- set fallback.messages = fallback.messages + [fallback.message] %}
    {%- endfor %}
    {%- set messages = fallback.messages %}
{%- endif %}
"""

# FIRST is the index of the first message to which this applies.
FOLD_SYSTEM = r"""
{#- A system message for which there is no place opens the user's next message. #}
{%- if messages[FIRST:] | selectattr('role', 'equalto', 'system') | list %}
    {%- set fallback = namespace(messages=messages[:FIRST], pending='') %}
    {%- for message in messages[FIRST:] %}
        {%- if message['role'] == 'system' %}
            {%- set fallback.pending = fallback.pending ~ fallback_text(message['content']) ~ '\n\n' %}
        {%- elif not fallback.pending %}
            {%- set fallback.messages = fallback.messages + [message] %}
        {%- elif message['role'] == 'user' %}
            {%- set text = fallback.pending ~ fallback_text(message['content']) %}
            {%- set fallback.messages = fallback.messages + [{'role': 'user', 'content': text}] %}
            {%- set fallback.pending = '' %}
        {%- else %}
            {%- set alone = {'role': 'user', 'content': fallback.pending | trim} %}
            {%- set fallback.messages = fallback.messages + [alone, message] %}
            {%- set fallback.pending = '' %}
        {%- endif %}
    {%- endfor %}
    {%- if fallback.pending %}
        {%- set fallback.messages = fallback.messages + [{'role': 'user', 'content': fallback.pending | trim}] %}
    {%- endif %}
    {%- set messages = fallback.messages %}
{%- endif %}
"""


def exported_template(tokenizer: Tokenizer) -> str | dict[str, str] | None:
    """The chat template that training and sampling use: the tokenizer's own, after the fallbacks that it needs.

    Today's date is replaced by a fixed one. A template that was exported needs no more, so it comes back unchanged.
    """
    own = tokenizer.chat_template
    if isinstance(own, dict):
        # These are the two that transformers chooses between by itself.
        return {
            name: _undated(
                _extended(tokenizer, template) if name in ("default", "tool_use") else template
            )
            for name, template in own.items()
        }
    return _undated(_extended(tokenizer, own)) if own else None


def probe_tool(name: str) -> dict[str, Any]:
    """The schema of a tool with one argument, `key`, to find out what a template does with tools."""
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "?"}},
        "required": ["key"],
    }
    return {
        "type": "function",
        "function": {"name": name, "description": "?", "parameters": parameters},
    }


def probe_call(name: str, value: str, call_id: str = "call00000") -> dict[str, Any]:
    """A call of a `probe_tool`."""
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": {"key": value}},
    }


def _undated(template: str) -> str:
    return TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), template)


def _extended(tokenizer: Tokenizer, template: str) -> str:
    """Finds what the template lacks by rendering small conversations and looking for their words."""

    def render(messages: Sequence[Message], tools: Sequence[Any] | None = None) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except TEMPLATE_ERRORS:
            return ""

    user = {"role": "user", "content": "?"}

    def shows_tools(call_id: str) -> bool:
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
        text = render([user, call, result], [probe_tool("called"), probe_tool("probe_schema")])
        return all(word in text for word in ("probe_schema", "probe_argument", "probe_result"))

    # Some templates can't render anything without tools, and others nothing without a variable of their own.
    some_tools = None if render([user]) else [probe_tool("called")]
    if not render([user], some_tools):
        return template

    fallbacks = []
    if not shows_tools("call00000"):
        fallbacks.append(INLINE_TOOLS)
    elif not shows_tools("call_of_another_length"):
        fallbacks.append(SHORTEN_CALL_IDS)

    first = {"role": "system", "content": "probe_first"}
    later = {"role": "system", "content": "probe_later"}
    with_both = render(
        [first, user, {"role": "assistant", "content": "!"}, later, user], some_tools
    )
    if "probe_first" not in render([first, user], some_tools):
        fallbacks.append(FOLD_SYSTEM.replace("FIRST", "0"))
    elif with_both and not ("probe_first" in with_both and "probe_later" in with_both):
        fallbacks.append(FOLD_SYSTEM.replace("FIRST", "1"))

    return (
        "".join([TEXT_MACRO.lstrip(), *map(str.lstrip, fallbacks), template])
        if fallbacks
        else template
    )
