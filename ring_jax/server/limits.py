"""What a server takes on, and how it refuses more."""

import dataclasses

from ring_jax.errors import require

MOST_BODY_BYTES = 2**18
MOST_PASSAGES = 20
LEAST_RESPONSE_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int = 8
    """Requests that are worked on at once."""
    queue: int = 64
    """Requests that may wait for a slot."""
    context: int = 1024
    """Tokens in a slot, for a prompt and its response. A question may have half of them."""

    def room(self, response: int) -> int:
        """For a prompt with its earlier turns, before a response of up to so many tokens."""
        return max(self.context - response, self.context // 2)

    def __post_init__(self) -> None:
        for name, least in (("slots", 1), ("queue", 1), ("context", 128)):
            require(getattr(self, name) >= least, f"--{name} must be at least {least}.")


class Refusal(Exception):
    """An error for the client, with the fields that OpenAI gives one."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
