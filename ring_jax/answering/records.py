"""What the steps of a search hand to one another, and to the user."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

from ring_jax.corpus.records import Location, Unit
from ring_jax.corpus.text.quotes import located
from ring_jax.data.chat import Chat, History, Turn
from ring_jax.errors import require
from ring_jax.settings.answering import Search

MAX_QUESTION_TOKENS = 2048
DECLINED = "I recall no passage that answers this."
GENERAL = "Not from the documents: "
"""Opens a reply that the base model wrote with no passage."""
_SHOWN = """question answer evidence verified source location quoted span declined nearest candidates confidence
    citations described""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Query:
    question: str
    history: History = ()
    """The turns before it."""
    recalled: tuple[Unit, ...] = ()
    """What an earlier hop has found."""

    @classmethod
    def of(cls, question: str, history: Iterable["Answer | Mapping[str, str]"] = ()) -> Self:
        """From earlier answers, or from messages with a `role` and a `content`."""
        require(isinstance(question, str), f"A question must be a string, not {question!r:.40}.")
        turns: list[Turn] = []
        for one in history:
            if isinstance(one, Answer):
                turns += Turn("user", one.question), Turn("assistant", one.answer)
                continue
            require(
                isinstance(one, Mapping)
                and one.get("role") in ("system", "user", "assistant")
                and isinstance(one.get("content"), str),
                "A history holds answers, or messages of a role (system, user or assistant) and content: "
                f"not {one!r:.60}",
            )
            turns.append(Turn(one["role"], one["content"].encode(errors="replace").decode()))
        return cls(question, tuple(turns))


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A unit that may answer. It gains its fields as it is found, recited and read, and stays equal to itself."""

    expert: int
    cue: int | tuple[int, ...]
    """Its row among the units of that expert's memory; in the paper's recipe, the tokens that it opens with."""
    score: float = dataclasses.field(default=0.0, compare=False)
    """How well the search liked it."""
    unit: Unit = dataclasses.field(default=Unit("", ""), compare=False)
    complete: bool = dataclasses.field(default=True, compare=False)
    source: str | None = dataclasses.field(default=None, compare=False)
    """The unit's document, if its fingerprint is one of the corpus's."""
    location: Location | None = dataclasses.field(default=None, compare=False)
    edition: int = dataclasses.field(default=0, compare=False)
    """The place in time of the corpus that holds it."""
    merit: float = dataclasses.field(default=0.0, compare=False)

    @property
    def verified(self) -> bool:
        return self.source is not None

    def precedes(self, other: Self) -> bool:
        return self.source == other.source and isinstance(self.cue, int) and other.cue == self.cue + 1


@dataclasses.dataclass(frozen=True)
class Evidence:
    title: str
    content: str


@dataclasses.dataclass(frozen=True)
class Passage:
    """What `search` returns."""

    title: str
    content: str
    verified: bool
    source: str | None
    score: float
    """It compares the passages of one question, and means nothing beyond that."""
    location: Location | None = None

    @classmethod
    def of(cls, one: Candidate) -> Self:
        return cls(one.unit.title, one.unit.content, one.verified, one.source, one.merit, one.location)


@dataclasses.dataclass(frozen=True)
class Answer:
    question: str
    answer: str = ""
    evidence: Evidence | None = None
    verified: bool = False
    """The evidence is, to the letter, a unit of the corpus. That does not make it relevant, or the answer right."""
    source: str | None = None
    """The id of the verified evidence's document, after "NAME:" unless its corpus is the one named main."""
    searched: bool = False
    declined: bool = False
    well_formed: bool = False
    """A whole unit was recalled, and an answer followed."""
    expert: int = dataclasses.field(default=0, compare=False, repr=False)
    """The Knowledge Expert that recited the evidence. After a single pass, the first of its corpus's, or 0."""
    recalling: str = dataclasses.field(default="", compare=False, repr=False)
    """Only for a watcher, before the pick: how the leading candidate starts. Another may yet be picked."""
    nearest: Passage | None = dataclasses.field(default=None, compare=False)
    """Where the reader declined, the passage that came closest. It is no evidence."""
    confidence: float | None = dataclasses.field(default=None, compare=False)
    """From 0 to 1: how sure the reader is that its best passage answers the question."""
    start: int = dataclasses.field(default=0, compare=False, repr=False)
    """Which occurrence is meant, if the answer stands in the evidence more than once."""
    location: Location | None = dataclasses.field(default=None, compare=False)
    """Where the verified evidence stands in the corpus's files."""
    candidates: tuple[Passage, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The other passages that were recalled, the best first."""
    citations: tuple[Passage, ...] = dataclasses.field(default=(), compare=False)
    """All the passages that the answer rests on, as they were read. The evidence is one of them."""
    described: bool = False
    """The answer says what the documents are, for a greeting or a question about that."""

    @classmethod
    def resting_on(cls, question: str, main: Candidate, cited: Sequence[Candidate] = ()) -> Self:
        """With its evidence, and no text yet."""
        return cls(
            question,
            evidence=Evidence(main.unit.title, main.unit.content),
            verified=main.verified,
            source=main.source,
            searched=True,
            well_formed=main.complete,
            expert=main.expert,
            location=main.location,
            citations=tuple(map(Passage.of, cited or [main])),
        )

    @property
    def response(self) -> str:
        """What the model itself said, for scoring."""
        return "" if self.declined else self.answer.removeprefix(GENERAL)

    @property
    def span(self) -> tuple[int, int] | None:
        """If the answer is quoted, then `evidence.content[start:end]` is the answer."""
        return located(self.answer, self.evidence.content, self.start) if self.evidence else None

    @property
    def quoted(self) -> bool:
        return self.span is not None

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"quoted": self.quoted, "span": self.span}
        return {name: fields[name] for name in _SHOWN}


Watch = Callable[[Answer], None]
Glimpse = Callable[[str], None]


class Finder(Protocol):
    """Where the default recipe gets its passages: from the memories, or in a comparison from stored text."""

    def find(self, queries: Sequence[Query], search: Search) -> list[list[Candidate]]:
        """Each query's candidates, the best first. A request that plainly needs no documents gets none."""

    def neighbours(self, candidate: Candidate, steps: Sequence[int] = (-1, 1)) -> list[Candidate]:
        """The units before and after it in its document."""

    def recite(self, candidates: Sequence[Candidate], glimpse: Glimpse | None = None) -> list[Unit]:
        """`glimpse` may be shown the first one's start."""


def checked_prompt(chat: Chat, question: str) -> list[int]:
    require(isinstance(question, str), f"A question must be a string, not {question!r:.40}.")
    require(question.strip(), "The question is empty.")
    require(question.encode(errors="replace").decode() == question, "The question is not valid UTF-8. Retype it.")
    prompt = chat.prompt(question[: 32 * MAX_QUESTION_TOKENS])
    require(
        len(prompt) <= MAX_QUESTION_TOKENS and len(question) <= 32 * MAX_QUESTION_TOKENS,
        f"The question {question[:40]!r}... is over the limit of {MAX_QUESTION_TOKENS} tokens. Shorten it.",
    )
    return prompt
