"""OpenAI's chat completions."""

import dataclasses
import functools
import time
import uuid
from typing import Annotated, Any, Literal

import pydantic

from ring_jax.server import markdown
from ring_jax.server.engine import Progress
from ring_jax.server.limits import Refusal
from ring_jax.server.protocol import Asking, Count, Message, Reply, TextFormat, about, error, event

_DONE = "data: [DONE]\n\n"


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class CompletionRequest(Asking):
    messages: list[Message] = pydantic.Field(min_length=1)
    stream_options: _StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | Annotated[list[str], pydantic.Field(max_length=4)] | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: TextFormat | None = None
    html: bool = False
    """For the page: the chunk that finishes has the answer as HTML too."""

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def reply(self, model: str, bare: bool, prompt_tokens: int) -> Reply:
        stops = [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())]
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return _Completion(model, bare, prompt_tokens, stops, with_usage, self.html)


@dataclasses.dataclass
class _Completion(Reply):
    with_usage: bool = False
    with_html: bool = False
    _has_begun: bool = False

    @functools.cached_property
    def _head(self) -> dict[str, Any]:
        return {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.model}

    def whole(self, progress: Progress) -> dict[str, Any]:
        message = {"role": "assistant", "content": self.text(progress)[0], "refusal": None} | self._annotations(
            progress
        )
        choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": progress.finish}]
        return self._head | {"object": "chat.completion", "choices": choices} | self._usage(progress) | about(progress)

    def events(self, progress: Progress) -> str:
        """The first chunk has the evidence, and so has the one that finishes, with the answer's place in it."""
        chunks = [] if self._has_begun else [self._chunk({"role": "assistant", "content": ""}) | about(progress)]
        self._has_begun = True
        if new := self.new_text(progress):
            chunks.append(self._chunk({"content": new} | self._annotations(progress)))
        if not progress.finish:
            return "".join(map(event, chunks))
        html = {"html": markdown.as_html(progress.answer)} if self.with_html else {}
        chunks.append(self._chunk({}, progress.finish) | about(progress) | html)
        if self.with_usage:
            chunks.append(self._chunk({}) | {"choices": []} | self._usage(progress))
        return "".join(map(event, chunks)) + _DONE

    def failure(self, refusal: Refusal) -> str:
        return event(error(refusal)) + _DONE

    def _annotations(self, progress: Progress) -> dict[str, Any]:
        cited = [{"type": "url_citation", "url_citation": vars(one)} for one in self.text(progress)[1]]
        return {"annotations": cited} if cited else {}

    def _chunk(self, delta: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
        choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _usage(self, progress: Progress) -> dict[str, Any]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": progress.tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}
