"""OpenAI's Responses API. The server keeps no conversation, so each request brings its own."""

import dataclasses
import functools
import time
import uuid
from typing import Any, Literal

import pydantic

from ring_jax.server.engine import Progress
from ring_jax.server.limits import Refusal
from ring_jax.server.protocol import Asking, Count, Message, Reply, TextFormat, about, event


class _Text(pydantic.BaseModel):
    format: TextFormat | None = None


class ResponseRequest(Asking):
    input: list[Message] = pydantic.Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: _Text | None = None
    background: Literal[False] | None = None
    previous_response_id: None = None
    conversation: None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_messages(cls, given: Any) -> Any:
        """Items of other types are tools' calls and results, and reasoning."""
        if not isinstance(given, list):
            return [{"role": "user", "content": given}]
        return [one for one in given if not isinstance(one, dict) or one.get("type", "message") == "message"]

    @pydantic.field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _is_not_kept(cls, given: Any) -> None:
        if given is not None:
            raise ValueError("this server keeps no conversation, so send the earlier messages in `input`")

    @property
    def messages(self) -> list[Message]:
        return [Message.model_validate({"role": "system", "content": self.instructions}), *self.input]

    @property
    def limit(self) -> int | None:
        return self.max_output_tokens

    def reply(self, model: str, bare: bool, prompt_tokens: int) -> Reply:
        return _Response(model, bare, prompt_tokens)


@dataclasses.dataclass
class _Response(Reply):
    _count: int = 0
    """Of the events so far."""

    @functools.cached_property
    def _head(self) -> dict[str, Any]:
        made = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        return made | {"model": self.model, "tools": [], "tool_choice": "none", "parallel_tool_calls": False}

    def _item(self, status: str, *content: dict[str, Any]) -> dict[str, Any]:
        name = self._head["id"].replace("resp", "msg")
        return {"id": name, "type": "message", "role": "assistant", "status": status, "content": content}

    def whole(self, progress: Progress) -> dict[str, Any]:
        (text, citations), is_cut = self.text(progress), progress.finish == "length"
        part = _part(text, [{"type": "url_citation", **vars(one)} for one in citations])
        status = "incomplete" if is_cut else "completed"
        usage = {
            "input_tokens": self.prompt_tokens,
            "output_tokens": progress.tokens,
            "total_tokens": self.prompt_tokens + progress.tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        own = {"status": status, "error": None, "output": [self._item(status, part)], "usage": usage}
        details = {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        return self._head | own | details | about(progress)

    def events(self, progress: Progress) -> str:
        item, events = self._item("in_progress"), list[tuple[str, dict[str, Any]]]()
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        if not self._count:
            begun = {"response": self._head | {"status": "in_progress", "output": []}}
            events += [("created", begun), ("in_progress", begun)]
            events.append(("output_item.added", {"output_index": 0, "item": item}))
            events.append(("content_part.added", place | {"part": _part("", [])}))
        if new := self.new_text(progress):
            events.append(("output_text.delta", place | {"delta": new, "logprobs": []}))
        if progress.finish:
            whole = self.whole(progress)
            [item] = whole["output"]
            [part] = item["content"]
            for number, one in enumerate(part["annotations"]):
                events.append(("output_text.annotation.added", place | {"annotation_index": number, "annotation": one}))
            events.append(("output_text.done", place | {"text": part["text"], "logprobs": []}))
            events.append(("content_part.done", place | {"part": part}))
            events += [("output_item.done", {"output_index": 0, "item": item}), (whole["status"], {"response": whole})]
        return "".join(self._event(f"response.{kind}", fields) for kind, fields in events)

    def failure(self, refusal: Refusal) -> str:
        return self._event("error", {"message": str(refusal), "code": refusal.code, "param": refusal.param})

    def _event(self, kind: str, fields: dict[str, Any]) -> str:
        self._count += 1
        return event({"type": kind, "sequence_number": self._count - 1} | fields)


def _part(text: str, annotations: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": annotations}
