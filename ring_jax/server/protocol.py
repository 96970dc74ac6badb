"""What OpenAI's two APIs and our search have in common: messages, errors, and a reply that grows."""

import abc
import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic

from ring_jax.data.chat import History, Turn
from ring_jax.server import markdown
from ring_jax.server.engine import Progress
from ring_jax.server.limits import MOST_PASSAGES, Refusal

Body = TypeVar("Body", bound=pydantic.BaseModel)
Count = Annotated[int, pydantic.Field(ge=1, strict=True)]
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class _Part(pydantic.BaseModel):
    type: str
    text: str | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("text", "refusal"))
    """A picture, a sound or a file has none."""


class Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[_Part]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_parts(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(text := given.get("content") or "", str):
            return given | {"content": [{"type": "text", "text": text}]}
        return given

    @property
    def turn(self) -> Turn:
        text = "\n".join(part.text for part in self.content if part.text is not None)
        return Turn(
            self.role.replace("developer", "system"),
            markdown.without_grounds(text) if self.role == "assistant" else text,
        )


class TextFormat(pydantic.BaseModel):
    type: Literal["text"]


class Asking(pydantic.BaseModel):
    """What would change a reply's shape is refused. Any other field, such as `temperature`, is ignored."""

    stream: bool | None = None
    tool_choice: Literal["none", "auto"] | None = None
    bare: bool | None = None
    """The text is then the answer alone. Left out, it is as the server was started."""


class SearchRequest(pydantic.BaseModel):
    question: str | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("question", "query"))
    messages: list[Message] = []
    top: int = pydantic.Field(4, ge=1, le=MOST_PASSAGES, validation_alias=pydantic.AliasChoices("top", "top_k"))

    @pydantic.model_validator(mode="after")
    def _as_a_conversation(self) -> Self:
        if self.question is not None:
            self.messages.append(Message.model_validate({"role": "user", "content": self.question}))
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


def conversation(messages: Sequence[Message]) -> tuple[History, str]:
    """The earlier turns, and the question, which is the user's last message. Tools' results are left out."""
    last = max((at for at, one in enumerate(messages) if one.role == "user"), default=None)
    if last is None or messages[-1].role == "assistant":
        raise Refusal(400, "The messages must end with a question from the user.", "invalid_value", "messages")
    if other := next((part.type for part in messages[last].content if part.text is None), None):
        message = f"The model reads text alone, and the question has a part of type {other[:40]}."
        raise Refusal(400, message, "invalid_value", "messages")
    later = (one.turn for one in messages[last:] if one.role in ("system", "developer"))
    earlier = (one.turn for one in messages[:last] if one.role not in ("tool", "function"))
    return tuple(turn for turn in (*later, *earlier) if turn.content), messages[last].turn.content


def error(refusal: Refusal) -> dict[str, Any]:
    kind = _KINDS.get(min(refusal.status, 500), "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def event(data: dict[str, Any]) -> str:
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"


def about(progress: Progress) -> dict[str, Any]:
    """The fields that a reply has beside OpenAI's."""
    return {name: value for name, value in progress.answer.to_json().items() if name != "question"}


@dataclasses.dataclass
class Reply(abc.ABC):
    """One reply, as it grows."""

    model: str
    bare: bool
    prompt_tokens: int
    stops: Sequence[str] = ()
    _sent: int = dataclasses.field(default=0, init=False)

    def stopped(self, progress: Progress) -> Progress:
        """Ended before the first of the request's stop texts, if it has come to one."""
        text = progress.answer.answer
        if (end := min((text.find(stop) for stop in self.stops if stop in text), default=None)) is None:
            return progress
        return Progress(dataclasses.replace(progress.answer, answer=text[:end]), progress.tokens, "stop")

    def text(self, progress: Progress) -> tuple[str, list[markdown.Citation]]:
        text, citations = markdown.with_grounds(progress.answer)
        if not self.bare:
            return text, citations
        bare = progress.answer.answer
        return bare, [dataclasses.replace(one, start_index=0, end_index=len(bare)) for one in citations]

    def new_text(self, progress: Progress) -> str:
        """What has not been streamed yet. An answer from passages comes whole."""
        text = self.text(progress)[0]
        if not progress.finish:  # Its end may be a part of a character, or of a stop text.
            text = "" if progress.answer.evidence else text.rstrip("\ufffd")
            text = text[: max(len(text) + 1 - max(map(len, self.stops), default=1), 0)]
        new, self._sent = text[self._sent :], max(len(text), self._sent)
        return new

    @abc.abstractmethod
    def whole(self, progress: Progress) -> dict[str, Any]: ...

    @abc.abstractmethod
    def events(self, progress: Progress) -> str: ...

    @abc.abstractmethod
    def failure(self, refusal: Refusal) -> str:
        """The events that end a stream which has failed."""
