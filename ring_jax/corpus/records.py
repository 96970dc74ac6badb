"""The plain values that the rest of the project passes around."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Literal, Self

from ring_jax.corpus.text.blocks import Block

_TAG_START = re.compile(r"<(?=/?(?:retrieval|answer)>)")


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a unit can be looked up. What the corpus did not say is None."""

    file: str | None = None
    """From the corpus's folder."""
    lines: tuple[int, int] | None = None
    """The first and the last, counted from 1."""
    page: int | None = None
    url: str | None = None

    def __str__(self) -> str:
        first, last = self.lines or (0, 0)
        lines = f"line {first}" if first == last else f"lines {first} to {last}"
        parts = self.file, lines if first else None, f"page {self.page}" if self.page else None, self.url
        return ", ".join(filter(None, parts))

    def within(self, source: str | None) -> str:
        """A document's id, and then what that leaves unsaid."""
        where = str(dataclasses.replace(self, file=None) if f":{source}".endswith(f":{self.file}") else self)
        return f"{source} ({where})" if where else str(source)


@dataclasses.dataclass(frozen=True)
class Document:
    id: str
    title: str  # Empty when the document has none.
    text: str
    location: Location = dataclasses.field(default=Location(), compare=False, repr=False)
    blocks: Sequence[Block] | None = dataclasses.field(default=None, compare=False, repr=False)
    """The structure of a file's text. A row has none."""


@dataclasses.dataclass(frozen=True)
class Unit:
    """A memory unit: a passage of the document `source`."""

    title: str
    content: str
    source: str = ""

    @property
    def text(self) -> str:
        """What the model memorises. A tag in the user's text is JSON-escaped, so it cannot close a block."""
        return escape_tags(json.dumps({"title": self.title, "content": self.content}, ensure_ascii=False))


@dataclasses.dataclass(frozen=True)
class Precut(Document):
    """A document that was cut earlier. Its units are taken as they are."""

    units: Sequence[tuple[Unit, Location]] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, name: str, units: Sequence[tuple[Unit, Location]]) -> Self:
        own = [(dataclasses.replace(unit, source=name), location) for unit, location in units]
        return cls(name, own[0][0].title, "\n\n".join(unit.content for unit, _ in own), units=own)

    @classmethod
    def each(cls, units: Sequence[Unit], prefix: str = "") -> list[Self]:
        """A numbered document for each unit."""
        return [cls.of(f"{prefix}{number}", [(unit, Location())]) for number, unit in enumerate(units)]


@dataclasses.dataclass(frozen=True)
class Question:
    """A row of a user's question file."""

    question: str
    answers: tuple[str, ...] = ()
    document: str | None = None
    reference: str | None = None
    documents: tuple[str, ...] = ()
    """Every document that the answer draws on, where the row lists them."""
    history: tuple[str, ...] = ()
    """The questions that came before it, the oldest first."""
    standalone: str | None = None
    """The question as it would be asked without those."""


@dataclasses.dataclass(frozen=True)
class Triple:
    """A question aligned to the unit that answers it. `reference` occurs literally in that unit's content."""

    question: str
    answer: str
    reference: str
    unit: int
    origin: Literal["user", "teacher", "probe"]

    @property
    def lesson(self) -> "Lesson":
        return Lesson(self.question, (self.answer,), self.reference, self.unit)


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A question that teaches reading. With no `answers`, its unit is on the subject and does not answer it."""

    question: str
    answers: tuple[str, ...]
    reference: str
    """What in the unit gives the answer. For a yes or a no, it is the sentence that decides."""
    unit: int
    history: tuple[str, ...] = ()
    partner: int | None = None
    """Another unit that must be read first."""
    standalone: str | None = None

    @property
    def yes_or_no(self) -> bool | None:
        return yes_or_no(self.answers)


def yes_or_no(answers: Sequence[str]) -> bool | None:
    said = answers[0].casefold().strip(" .!") if answers else ""
    return {"yes": True, "true": True, "no": False, "false": False}.get(said)


@dataclasses.dataclass(frozen=True)
class Instruction:
    """A general request, which needs no search."""

    prompt: str
    response: str | None = None
    complete: bool = True  # False when the response was cut short, so that no end of turn follows it.


def escape_tags(text: str) -> str:
    return _TAG_START.sub(r"\\u003c", text)
