"""The one exception that users are meant to see."""


class RingError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raises `RingError(message)` unless `condition` holds."""
    if not condition:
        raise RingError(message)
