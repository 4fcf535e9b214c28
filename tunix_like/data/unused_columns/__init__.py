"""Finds the columns that a job would not use, and refuses the job if one changes what a row means.

A column counts as used if its text is part of what the job reads, however it got there: through a
layout, `prompt_template`, or the user's own code. Whether an unused column matters is judged by its
name and its values.
"""

from tunix_like.data.unused_columns.check import ANY_COLUMN, check_columns
from tunix_like.data.unused_columns.names import is_bookkeeping

__all__ = ["ANY_COLUMN", "check_columns", "is_bookkeeping"]
