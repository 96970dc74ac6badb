"""Uvicorn, set up to close connections that send no whole request."""

import asyncio
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

_SECONDS_FOR_HEADERS = 10.0


class _Impatient(H11Protocol):
    """Uvicorn's own timer starts only after a response, and any byte stops it."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_a_request()

    def on_response_complete(self) -> None:
        self._await_a_request()
        super().on_response_complete()

    def _await_a_request(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(_SECONDS_FOR_HEADERS, self._close_unless_asked, self.cycle)

    def _close_unless_asked(self, last: object) -> None:
        if self.cycle is last:
            self.transport.close()


def server_for(app: Any) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, http=_Impatient, log_level="warning", lifespan="off", ws="none"))
