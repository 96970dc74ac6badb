"""The exceptions that users are meant to see."""


class RingError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class HostLost(RingError):
    """Another process of the job has gone, so nothing more can be done together."""


def require(condition: object, message: str) -> None:
    """Raises `RingError(message)` unless `condition` holds."""
    if not condition:
        raise RingError(message)
