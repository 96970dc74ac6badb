"""OpenAI's chat completions: what a request may say, and the shapes of the replies."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic

from ring_jax.data.chat import History, Turn
from ring_jax.server.engine import Progress
from ring_jax.server.limits import MOST_PASSAGES, Refusal

Body = TypeVar("Body", bound=pydantic.BaseModel)
_Count = Annotated[int, pydantic.Field(ge=1, strict=True)]
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class _Part(pydantic.BaseModel):
    type: Literal["text"]
    text: str


class _Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[_Part]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_parts(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(text := given.get("content") or "", str):
            return given | {"content": [{"type": "text", "text": text}]}
        return given


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class _Format(pydantic.BaseModel):
    type: Literal["text"]


class ChatRequest(pydantic.BaseModel):
    """What would change a reply's shape is refused. Any other field, such as `temperature`, is ignored."""

    messages: list[_Message] = pydantic.Field(min_length=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: str | Annotated[list[str], pydantic.Field(max_length=4)] | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: _Format | None = None
    tool_choice: Literal["none", "auto"] | None = None


class SearchRequest(pydantic.BaseModel):
    question: str | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("question", "query"))
    messages: list[_Message] = []
    top: int = pydantic.Field(4, ge=1, le=MOST_PASSAGES, validation_alias=pydantic.AliasChoices("top", "top_k"))

    @pydantic.model_validator(mode="after")
    def _as_a_conversation(self) -> Self:
        if self.question is not None:
            self.messages.append(_Message(role="user", content=[_Part(type="text", text=self.question)]))
        if not self.messages:
            raise ValueError("give a question, or messages")
        return self


def parsed(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as invalid:
        first = invalid.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise Refusal(400, f"{param or 'The body'}: {first['msg']}.", first["type"], param) from None


def conversation(messages: Sequence[_Message]) -> tuple[History, str]:
    """The earlier turns, and the question."""
    if messages[-1].role != "user":
        raise Refusal(400, "The last message must be the user's.", "invalid_value", "messages")
    *history, last = (
        Turn(one.role.replace("developer", "system"), "\n".join(part.text for part in one.content))
        for one in messages
        if one.role not in ("tool", "function")
    )
    return tuple(history), last.content


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _KINDS.get(min(refusal.status, 500), "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


class Reply:
    """One completion, as it grows."""

    def __init__(self, model: str, request: ChatRequest, prompt_tokens: int) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._stops = [*filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or ())]
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._prompt_tokens = prompt_tokens
        self._sent: int | None = None

    def stopped(self, progress: Progress) -> Progress:
        """Ended before the first of the request's stop texts, if it has come to one."""
        text = progress.answer.answer
        if (end := min((text.find(stop) for stop in self._stops if stop in text), default=None)) is None:
            return progress
        return Progress(dataclasses.replace(progress.answer, answer=text[:end]), progress.tokens, "stop")

    def whole(self, progress: Progress) -> dict[str, Any]:
        message = {"role": "assistant", "content": progress.answer.answer, "refusal": None}
        choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": progress.finish}]
        return self._head | {"object": "chat.completion", "choices": choices} | self._usage(progress) | _about(progress)

    def chunks(self, progress: Progress) -> list[dict[str, Any]]:
        """The first chunk has the evidence, and so has the one that finishes, with the answer's place in it."""
        text, chunks = progress.answer.answer, []
        if not progress.finish:  # Its end may be a part of a character, or of a stop text.
            text = text.rstrip("\ufffd")
            text = text[: max(len(text) + 1 - max(map(len, self._stops), default=1), 0)]
        if self._sent is None:
            self._sent, chunks = 0, [self._chunk({"role": "assistant", "content": ""}) | _about(progress)]
        if new := text[self._sent :]:
            self._sent, chunks = len(text), [*chunks, self._chunk({"content": new})]
        if progress.finish:
            chunks.append(self._chunk({}, progress.finish) | _about(progress))
            chunks += [self._chunk({}) | {"choices": []} | self._usage(progress)] * self._with_usage
        return chunks

    def _chunk(self, delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _usage(self, progress: Progress) -> dict[str, Any]:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": progress.tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}


def _about(progress: Progress) -> dict[str, Any]:
    return {name: value for name, value in progress.answer.to_json().items() if name not in ("question", "answer")}
