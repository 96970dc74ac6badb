"""What the steps of a search hand to one another, and to the user."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from ring_jax.corpus.records import Location, Unit
from ring_jax.corpus.text.quotes import located
from ring_jax.data.chat import Chat
from ring_jax.errors import require
from ring_jax.search.settings import Search

MAX_QUESTION_TOKENS = 2048
DECLINED = "I recall no passage that answers this."
GENERAL = "Not from the documents: "
"""Opens a reply that the base model wrote with no passage."""
_SHOWN = """question answer evidence verified source location quoted span declined nearest candidates confidence
    understood respelled described""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Lead:
    """A unit that has been found, and not yet recited."""

    expert: int
    cue: int | tuple[int, ...]
    """Its number in that expert's memory, or the tokens that it opens with."""
    score: float = dataclasses.field(compare=False)
    share: float = dataclasses.field(default=0.0, compare=False)
    """The finder's score, over the whole weight of the question's words."""
    opens: bool = False
    """It is known to be the first unit of its document."""


@dataclasses.dataclass(frozen=True)
class Recollection:
    unit: Unit
    source: str | None
    """The unit's document, if its fingerprint is one of the corpus's."""
    log_prob: float
    """How well the search liked it: the finder's score, or the log-probability of its opening."""
    complete: bool
    expert: int = 1
    edition: int = 0
    """The place in time of the corpus that holds it."""
    lead: Lead | None = None
    location: Location | None = None


@dataclasses.dataclass(frozen=True)
class Verdict:
    """On one recollection. Only a reader says more than its merit."""

    merit: float
    quotation: tuple[int, int] | None = None
    confidence: float | None = None
    """From 0 to 1: how sure the reader is that it answers the question."""
    needless: bool = False
    """If it does not, that is because the request needs no documents."""
    respelled: str | None = None
    """The question that it was read for, if that is not the one that was typed."""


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
    def of(cls, found: Recollection, score: float) -> Self:
        return cls(found.unit.title, found.unit.content, found.source is not None, found.source, score, found.location)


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
    respelled: str | None = dataclasses.field(default=None, compare=False)
    """The question as it was searched for and read, if a typing mistake was mended."""
    start: int = dataclasses.field(default=0, compare=False, repr=False)
    """Which occurrence is meant, if the answer stands in the evidence more than once."""
    location: Location | None = dataclasses.field(default=None, compare=False)
    """Where the verified evidence stands in the corpus's files."""
    candidates: tuple[Passage, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The other passages that were recalled, the best first."""
    understood: str | None = dataclasses.field(default=None, compare=False)
    """The question as it would be asked alone, if it leans on the turns before it."""
    described: bool = False
    """The answer says what the documents are, for a greeting or a question about that."""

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


class Way(Protocol):
    """The steps that differ between finding units by their addresses and by their openings."""

    def find(self, questions: Sequence[str], search: Search) -> list[list[Lead]]:
        """Each question's leads, the best first. A request that plainly needs no documents gets none."""

    def recite(self, leads: Sequence[Lead], glimpse: Glimpse | None = None) -> list[tuple[Unit, bool] | None]:
        """Each lead's unit, and whether it was recited to its end. `glimpse` may be shown the first one's start."""

    def weigh(
        self, questions: Sequence[str], recalled: Sequence[Sequence[Recollection]], search: Search
    ) -> list[list[float] | None]:
        """The merit of each recollection, or None for a request that turns out to need no documents."""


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
