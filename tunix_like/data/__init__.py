"""Turns the user's files into rows, and rows into token ids with loss masks.

`readers` parses files into records. `layouts` and `messages` bring each record to the standard
columns. `review` and `unused_columns` check the rows before training. `chat` tokenizes them.
"""

from tunix_like.data.readers.reader import read
from tunix_like.data.tasks import gsm8k, sums

__all__ = ["gsm8k", "read", "sums"]
