"""Turns the user's files into rows, and rows into token ids with loss masks.

`readers` parses files into records. `layouts` and `messages` bring each record to the standard
columns. `mixing` and `holding_out` join and divide data sets. `review` and `unused_columns` check
the rows before training. `chat` tokenizes them.
"""

from tunix_like.data.holding_out import split
from tunix_like.data.mixing import mix
from tunix_like.data.readers.reader import read
from tunix_like.data.system_prompts import with_system_prompt
from tunix_like.data.tasks import gsm8k, sums

__all__ = ["gsm8k", "mix", "read", "split", "sums", "with_system_prompt"]
