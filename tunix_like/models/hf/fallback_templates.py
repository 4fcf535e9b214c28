"""The Jinja that `chat_fallbacks` puts before a model's chat template to rewrite `messages`.

llama.cpp must be able to run it too. Its Jinja has no `dict()`, and its `selectattr` needs a value
to compare with.
"""

import re


def _jinja(source: str) -> str:
    """Drops the leading line break, and joins each line that ends in a backslash to the next."""
    return re.sub(r"\\\n *", "", source.lstrip())


# The other templates call this macro, which gives the text of a string or of a list of parts.
TEXT_MACRO = _jinja(r"""
{%- macro fallback_text(content) %}
    {%- if content is string %}{{- content }}
    {%- elif content %}{{- content | map(attribute='text') | join('') }}
    {%- endif %}
{%- endmacro %}
""")

INLINE_TOOLS = _jinja(r"""
{#- Tool schemas, calls and results become text, in the Hermes format. #}
{%- set fallback = namespace(needed=false, messages=[], parts=[]) %}
{%- for message in messages if message['role'] == 'tool' or 'tool_calls' in message %}
    {%- set fallback.needed = true %}
{%- endfor %}
{%- if tools or fallback.needed %}
    {%- for message in messages %}
        {%- if message['role'] == 'tool' %}
            {%- set result = '<tool_response>\n' ~ fallback_text(message['content']) \
                ~ '\n</tool_response>' %}
            {%- set fallback.parts = fallback.parts + [result] %}
            {%- if loop.last or messages[loop.index0 + 1]['role'] != 'tool' %}
                {%- set results = {'role': 'user', 'content': fallback.parts | join('\n')} %}
                {%- set fallback.messages = fallback.messages + [results] %}
                {%- set fallback.parts = [] %}
            {%- endif %}
        {%- elif message['tool_calls'] %}
            {%- set fallback.parts = [fallback_text(message['content'])] \
                if message['content'] else [] %}
            {%- for call in message['tool_calls'] %}
                {%- set given = call['function']['arguments'] %}
                {%- set arguments = given if given is string else given | tojson %}
                {%- set json = '{"name": ' ~ call['function']['name'] | tojson \
                    ~ ', "arguments": ' ~ arguments ~ '}' %}
                {%- set fallback.parts = fallback.parts \
                    + ['<tool_call>\n' ~ json ~ '\n</tool_call>'] %}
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
            {%- set fallback.system = fallback_text(messages[0]['content']) ~ '\n\n' \
                ~ fallback.system %}
            {%- set fallback.messages = fallback.messages[1:] %}
        {%- endif %}
        {%- set fallback.messages \
            = [{'role': 'system', 'content': fallback.system}] + fallback.messages %}
    {%- endif %}
    {%- set messages = fallback.messages %}
    {%- set tools = none %}
{%- endif %}
""")

SHORTEN_CALL_IDS = _jinja(r"""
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
                {%- set id = call['id'] \
                    if call['id'] | length == 9 else 'id' ~ position ~ ('00' ~ loop.index0)[-3:] %}
                {%- set renamed = {'id': id, 'type': 'function', 'function': call['function']} %}
                {%- set fallback.calls = fallback.calls + [renamed] %}
                {%- set fallback.renamed = fallback.renamed + [[call['id'], id]] %}
            {%- endfor %}
            {%- set fallback.message = {'role': 'assistant', 'content': message['content'] or '',
                                        'tool_calls': fallback.calls} %}
            {%- if message['reasoning_content'] %}
                {%- set fallback.message \
                    = {'role': 'assistant', 'content': message['content'] or '',
                                            'tool_calls': fallback.calls,
                                            'reasoning_content': message['reasoning_content']} %}
            {%- endif %}
        {%- else %}
            {%- set fallback.message = message %}
            {%- for ids in fallback.renamed \
                if message['role'] == 'tool' and ids[0] == message['tool_call_id'] %}
                {%- set fallback.message = {'role': 'tool', 'name': message['name'] or '',
                                            'content': message['content'], \
                                            'tool_call_id': ids[1]} %}
            {%- endfor %}
        {%- endif %}
        {%- set fallback.messages = fallback.messages + [fallback.message] %}
    {%- endfor %}
    {%- set messages = fallback.messages %}
{%- endif %}
""")

# FIRST must be replaced by the index of the first message to which this applies.
FOLD_SYSTEM = _jinja(r"""
{#- A system message for which there is no place opens the user's next message. #}
{%- if messages[FIRST:] | selectattr('role', 'equalto', 'system') | list %}
    {%- set fallback = namespace(messages=messages[:FIRST], pending='') %}
    {%- for message in messages[FIRST:] %}
        {%- if message['role'] == 'system' %}
            {%- set fallback.pending = fallback.pending ~ fallback_text(message['content']) \
                ~ '\n\n' %}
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
        {%- set fallback.messages = fallback.messages \
            + [{'role': 'user', 'content': fallback.pending | trim}] %}
    {%- endif %}
    {%- set messages = fallback.messages %}
{%- endif %}
""")
