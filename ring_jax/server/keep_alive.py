"""Keeps a request that waits in the queue from looking dead to a proxy, which gives up after about a minute."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from ring_jax.server.limits import Refusal

_SILENT_SECONDS = 20.0
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def response_of(parts: AsyncGenerator[str], failure: Callable[[Refusal], str], is_stream: bool) -> Response:
    """A refusal that comes soon has its own status. After that it can only stand in the body, as `failure` words it.

    While nothing comes, a stream gets a comment and JSON gets white space.
    """
    media_type, filler = ("text/event-stream", ": waiting\n\n") if is_stream else ("application/json", "\n")
    coming = asyncio.ensure_future(anext(parts, None))
    await asyncio.wait([coming], timeout=_SILENT_SECONDS)
    if coming.done() and (first := coming.result()) and not is_stream:
        await parts.aclose()
        return Response(first, media_type=media_type)

    async def body(coming: asyncio.Future[str | None]) -> AsyncIterator[str]:
        try:
            while not coming.done() or coming.result() is not None:
                if coming.done():
                    yield str(coming.result())
                    coming = asyncio.ensure_future(anext(parts, None))
                else:
                    yield filler
                await asyncio.wait([coming], timeout=_SILENT_SECONDS)
        except Refusal as refusal:
            yield failure(refusal)
        except ClientDisconnect:
            return
        finally:
            if not coming.cancel():
                with contextlib.suppress(RuntimeError):
                    await parts.aclose()

    return StreamingResponse(body(coming), headers=_HEADERS, media_type=media_type)
