"""Renders the user's messages as text, with the control tokens inside them escaped."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tunix_like.data.chat.answers import Tools
from tunix_like.data.chat.escapes import Escapes
from tunix_like.data.chat.turns import Turn, TurnRenderer
from tunix_like.data.messages.tools import tool_schemas
from tunix_like.data.reasoning import REASONING_FIELDS
from tunix_like.errors import UserError
from tunix_like.models.hf.chat_fallbacks import Message
from tunix_like.models.hf.chat_template import MARK, QUESTION, ChatTemplate


class ConversationRenderer:
    """Escapes messages and tools, and then has a `TurnRenderer` render them."""

    def __init__(self, template: ChatTemplate, escapes: Escapes) -> None:
        self._template = template
        self._escapes = escapes
        self._turns = TurnRenderer(template)

    def whole(self, messages: Sequence[Message], tools: Tools) -> str:
        """Returns the template's text for a finished conversation."""
        return self._template.render(self._escape_messages(messages), self._escape_tools(tools))

    def prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        """Returns the text that sampling continues."""
        return self._turns.prompt(self._escape_messages(messages), self._escape_tools(tools))

    def reply(self, messages: Sequence[Message]) -> str:
        """Returns the text that follows a sampled turn when an environment sends `messages`."""
        return self._turns.reply(self._escape_messages(messages, untrusted=True))

    def turns(
        self,
        messages: Sequence[Message],
        tools: Tools,
        indices: Iterable[int],
        continuing: int | None,
    ) -> Iterator[Turn]:
        """Yields the turn of each of the assistant's messages at `indices`.

        The message at `continuing`, if any, is the rest of the prefill just before it. No index may
        be lower than that.
        """
        escaped = self._escape_messages(messages)
        tools = self._escape_tools(tools)
        if continuing is None:
            for index in indices:
                yield self._turns.turn(escaped[:index], escaped[index], tools)
            return

        prefill = messages[continuing - 1]
        rest = messages[continuing]
        # Later turns see the prefill and its rest as one message.
        joined = {**prefill, **rest, "content": prefill["content"] + rest["content"]}
        through_joined = escaped[: continuing - 1] + self._escape_messages([joined])
        for index in indices:
            if index == continuing:
                # The rest may close a thought that the prefill opened.
                escaped_rest = self._escape_message(rest, self._escapes.in_reasoned_answer)
                yield self._turns.continued_turn(escaped[:index], escaped_rest, tools)
            else:
                history = through_joined + escaped[continuing + 1 : index]
                yield self._turns.turn(history, escaped[index], tools)

    def _escape_messages(
        self, messages: Sequence[Message], untrusted: bool = False
    ) -> list[Message]:
        """Escapes the messages. With `untrusted`, all but the assistant's count as tool results."""
        self._require_distinct_speakers(messages)
        escaped = []
        for message in messages:
            pattern = self._pattern_to_escape(message, untrusted)
            escaped.append(self._escape_message(message, pattern))
        return escaped

    def _pattern_to_escape(self, message: Message, untrusted: bool) -> re.Pattern[str]:
        if message["role"] == "assistant":
            if self._turns.starts_in_thought(message.get("content") or ""):
                return self._escapes.in_reasoned_answer
        elif untrusted or message["role"] == "tool":
            return self._escapes.in_untrusted_text
        return self._escapes.in_message

    def _escape_message(self, message: Message, pattern: re.Pattern[str]) -> Message:
        escaped = {name: self._escapes.escape(value, pattern) for name, value in message.items()}
        reasoning = escaped.get("reasoning_content")
        if reasoning:
            # Templates differ in the name under which they read it.
            escaped |= dict.fromkeys(REASONING_FIELDS, reasoning)
        return escaped

    def _escape_tools(self, tools: Tools) -> Tools:
        if not tools:
            return None
        return self._escapes.escape(tool_schemas(tools), self._escapes.in_message)

    def _require_distinct_speakers(self, messages: Sequence[Message]) -> None:
        """Refuses speakers of one role who differ only by names that the template does not show."""
        named = [message for message in messages if message.get("name")]
        if not named:
            return
        for role in ("user", "assistant"):
            names = {str(message["name"]) for message in named if message["role"] == role}
            if len(names) > 1 and not self._template_shows_names():
                raise UserError(
                    f"Messages of role {role!r} have several names, {sorted(names)!r:.60}, and the "
                    "chat template shows none. Write each speaker's name into the content, and "
                    "remove the 'name' fields."
                )

    def _template_shows_names(self) -> bool:
        return MARK in self._template.probe([{**QUESTION, "name": MARK}])
