"""Files to rows, and rows to tokens."""

from tunix_like.data.readers.reader import read
from tunix_like.data.tasks import gsm8k, sums

__all__ = ["gsm8k", "read", "sums"]
