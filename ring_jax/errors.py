"""The exceptions that users are meant to see."""

from typing import Any


class RingError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class HostLost(RingError):
    """Another process of the job has gone, so nothing more can be done together."""


class Damaged(RingError):
    """A checkpoint cannot be read, or does not hold what was written to it."""

    def __init__(self, checkpoint: Any, cause: str) -> None:
        super().__init__(f"The checkpoint {checkpoint} is damaged ({cause}).")
        self.checkpoint = checkpoint


def require(condition: object, message: str) -> None:
    """Raises `RingError(message)` unless `condition` holds."""
    if not condition:
        raise RingError(message)
