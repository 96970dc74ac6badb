"""The HTTP routes. They check a request, hand it to the engine, and wait; none runs the model."""

import asyncio
import contextlib
import dataclasses
import json
import pathlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from ring_jax.answering.records import MAX_QUESTION_TOKENS, Answer, checked_prompt
from ring_jax.data.chat import History
from ring_jax.errors import RingError
from ring_jax.server import chores, keep_alive, protocol
from ring_jax.server.access import Access
from ring_jax.server.completions import CompletionRequest
from ring_jax.server.engine import Engine, Event, Progress, Ticket
from ring_jax.server.limits import LEAST_RESPONSE_TOKENS, MOST_BODY_BYTES, Refusal
from ring_jax.server.metrics import Metrics
from ring_jax.server.responses import ResponseRequest

Handler = Callable[[Request], Awaitable[Response]]

_PAGE = pathlib.Path(__file__).parent / "page"
_FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js", "/replies.js": "replies.js"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_CLIENT_LEFT = 499
_SECONDS_FOR_A_BODY = 30


def application(engine: Engine, access: Access, name: str, bare: bool = False) -> Starlette:
    api = _API(engine, access, name, bare)
    routes = [
        *(Route(path, _page_file) for path in _FILES),
        Route("/health", api.health),
        Route("/metrics", api.guarded(api.report)),
        Route("/v1/models", api.guarded(api.models)),
        Route("/v1/models/{name:path}", api.guarded(api.models)),
        Route("/v1/chat/completions", api.guarded(api.chat), methods=["POST"]),
        Route("/v1/responses", api.guarded(api.responses), methods=["POST"]),
        Route("/v1/overview", api.guarded(api.overview)),
        Route("/v1/search", api.guarded(api.search), methods=["POST"]),
    ]
    cors = Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(
        routes=routes, middleware=[cors] if access.origins else [], exception_handlers={HTTPException: _no_route}
    )


async def _page_file(request: Request) -> Response:
    return FileResponse(_PAGE / _FILES[request.scope["path"]], headers=_PAGE_HEADERS)


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _refused(Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}"))


def _refused(refusal: Refusal) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
    return JSONResponse(protocol.error(refusal), refusal.status, headers)


def _failure(refusal: Refusal) -> str:
    return json.dumps(protocol.error(refusal))


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request is over the limit of {MOST_BODY_BYTES >> 10} KiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The request's body did not arrive within {_SECONDS_FOR_A_BODY} seconds.") from None
    return bytes(body)


def _kind(answer: Answer) -> str:
    if answer.evidence:
        return "verified" if answer.verified else "unverified"
    return "declined" if answer.declined else "described" if answer.described else "general"


class _API:
    def __init__(self, engine: Engine, access: Access, name: str, bare: bool) -> None:
        self._bare = bare
        self._engine, self._access, self._metrics = engine, access, Metrics(engine)
        self._model: dict[str, Any] = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ring"}

    def guarded(self, handle: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            try:
                self._access.check(request)
                response = await handle(request)
            except Refusal as refusal:
                response = _refused(refusal)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            self._metrics.requests.labels(handle.__name__, response.status_code).inc()
            return response

        return guarded

    async def health(self, request: Request) -> Response:
        """It needs no key, so it says nothing of the run."""
        if not self._engine.is_alive or (self._engine.current.is_outdated and self._engine.current.fault):
            return JSONResponse({"status": "failed"}, 503)
        return JSONResponse({"status": "stale" if self._engine.current.fault else "ok"})

    async def report(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        if request.path_params.get("name", self._model["id"]) != self._model["id"]:
            raise Refusal(404, f"The one model here is {self._model['id']}.", "model_not_found", "model")
        return JSONResponse(self._model if request.path_params else {"object": "list", "data": [self._model]})

    async def overview(self, request: Request) -> Response:
        return await self._json(request, Ticket("", (), overview=True), dataclasses.asdict)

    async def search(self, request: Request) -> Response:
        asked = protocol.parsed(protocol.SearchRequest, await _body(request))
        history, question = protocol.conversation(asked.messages)
        self._check(question)
        ticket = Ticket(question, history, top=asked.top)
        return await self._json(
            request, ticket, lambda found: {"question": question, "passages": [*map(dataclasses.asdict, found)]}
        )

    async def _json(self, request: Request, ticket: Ticket, shaped: Callable[[Any], dict[str, Any]]) -> Response:
        async def parts() -> AsyncGenerator[str]:
            async with contextlib.aclosing(self._events(request, ticket)) as events:
                found = await anext(events)
            yield json.dumps(shaped(found))

        return await keep_alive.response_of(parts(), _failure, is_stream=False)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, protocol.parsed(CompletionRequest, await _body(request)))

    async def responses(self, request: Request) -> Response:
        return await self._answer(request, protocol.parsed(ResponseRequest, await _body(request)))

    async def _answer(self, request: Request, asked: CompletionRequest | ResponseRequest) -> Response:
        history, question = protocol.conversation(asked.messages)
        chore = chores.reply_to(history, question)
        tokens = 0 if chore else self._prompt_tokens(history, question, asked.limit)
        reply = asked.reply(self._model["id"], self._bare if asked.bare is None else asked.bare, tokens)

        def written(progress: Progress) -> str:
            return reply.events(progress) if asked.stream else json.dumps(reply.whole(progress))

        async def parts() -> AsyncGenerator[str]:
            if chore:
                yield written(Progress(Answer(question, chore), finish="stop"))
                return
            async with contextlib.aclosing(self._events(request, Ticket(question, history, asked.limit))) as events:
                while not (progress := reply.stopped(await anext(events))).finish:
                    if asked.stream:
                        yield written(progress)
            self._metrics.answers.labels(_kind(progress.answer)).inc()
            yield written(progress)

        return await keep_alive.response_of(parts(), reply.failure if asked.stream else _failure, bool(asked.stream))

    def _prompt_tokens(self, history: History, question: str, max_tokens: int | None) -> int:
        """Of the messages that are kept. The system message always is, so one that does not fit is refused."""
        self._check(question)
        current, limits = self._engine.current, self._engine.limits
        room = limits.room(max_tokens or current.search.max_general_tokens)
        tokens = len(current.ring.library.chat.conversation(history, question, room))
        if tokens > (most := limits.context - LEAST_RESPONSE_TOKENS):
            message = (
                f"The system message and the question have {tokens:,} tokens, and the server takes {most:,}. "
                "Shorten them, or start it with a larger --context."
            )
            raise Refusal(400, message, "context_length_exceeded", "messages")
        return tokens

    def _check(self, question: str) -> None:
        chat, most = self._engine.current.ring.library.chat, min(self._engine.limits.context // 2, MAX_QUESTION_TOKENS)
        if len(question) > 32 * most or len(chat.prompt(question)) > most:
            message = f"The question is over the server's limit of {most} tokens."
            raise Refusal(400, message, "context_length_exceeded", "messages")
        try:
            checked_prompt(chat, question)
        except RingError as error:
            raise Refusal(400, str(error), "invalid_value", "messages") from None

    async def _events(self, request: Request, ticket: Ticket) -> AsyncGenerator[Any]:
        """What the engine delivers, for as long as the client stays."""
        loop, queue, began = asyncio.get_running_loop(), asyncio.Queue[Event | Exception](), time.monotonic()

        def deliver(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, event)

        async def notice_leaving() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._engine.withdraw(ticket)
            queue.put_nowait(ClientDisconnect())

        ticket.deliver = deliver
        self._engine.submit(ticket)
        noticing = asyncio.create_task(notice_leaving())
        try:
            while not isinstance(event := await queue.get(), Exception):
                yield event
            raise event
        finally:
            noticing.cancel()
            self._engine.withdraw(ticket)
            self._metrics.seconds.observe(time.monotonic() - began)
