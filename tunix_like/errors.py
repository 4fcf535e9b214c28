"""The one exception type for mistakes that the caller can correct."""


class UserError(ValueError):
    """Bad input or settings. The message says what was wrong, where, and what to do."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)
