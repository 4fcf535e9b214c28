"""Converts rows in the layouts of common data sets to one standard set of columns.

`prompt`, `completion`, `chosen` and `rejected` are each a string or a list of messages. `messages`
is a whole conversation, `text` is plain text, `tools` holds schemas, and `answer` is what a reward
compares with. Other columns pass through, for reward functions to read.
"""

from tunix_like.data.layouts.standard import standardize

__all__ = ["standardize"]
