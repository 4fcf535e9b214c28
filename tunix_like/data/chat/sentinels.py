"""Defines the characters that we put into messages to see what a chat template does with them.

They are code points that Unicode sets aside for a program's internal use. One that occurs in the
user's text is escaped, so none is ever mistaken for ours.
"""

from tunix_like.models.hf.chat_template import MARK

# Between these two stands the number of an escaped token.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
# Put in or beside a piece of an answer, it shows whether and where the template writes that piece.
TRACER = "\ufdd3"
# Put inside a thought's marker, it keeps the template from acting on that marker.
DISGUISE = "\ufdd4"

# CLOSE means nothing without an OPEN before it, and so needs no escape.
SENTINELS = (OPEN, MARK, TRACER, DISGUISE)
