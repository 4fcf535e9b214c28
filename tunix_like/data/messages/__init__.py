"""Converts chat messages, as OpenAI and ShareGPT spell them, to the form that templates read."""

from tunix_like.data.messages.conversations import Messages, conversation

__all__ = ["Messages", "conversation"]
