"""What the answer adapter reads and writes.

    Title: Pelmet > Timeouts
    Pelmet gives up on a socket after five seconds.
    Question: how long before it drops a connection
    Answer: five seconds

The frozen base model runs everything up to "Question:". A response's first token is its *marker*, here the colon.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jaxtyping import Float

from ring_jax.corpus.records import Lesson, Unit
from ring_jax.corpus.text import quotes
from ring_jax.data.chat import Chat

LONGEST_RESPONSE = 32
_FIRST_ASKED, _LAST_ASKED, _EARLIER, _TURNS = 32, 32, 24, 2
LONGEST_PROMPT = _FIRST_ASKED + _LAST_ASKED + _EARLIER + 24
"""Of a long request, only the start and the end are read, which is where its question stands."""


class Marker(enum.Enum):
    NONE = "-"
    """The passage does not answer. Nothing follows."""
    FACT = ":"
    LONG = ">"
    """A sentence, a block of code or a list of steps. Its first and last words follow."""
    YES = "+"
    NO = "!"
    """The deciding sentence follows these, likewise."""


def log_odds(logits: Float[Any, "*rows marker"]) -> Float[Any, "*rows"]:
    """That a passage answers, from the markers' logits."""
    logsumexp = scipy.special.logsumexp if isinstance(logits, np.ndarray) else jax.nn.logsumexp
    return logsumexp(logits[..., 1:], axis=-1) - logits[..., 0]


@dataclasses.dataclass(frozen=True)
class Context:
    """One unit, or a few that are read as one passage."""

    units: tuple[Unit, ...]

    @functools.cached_property
    def _parts(self) -> list[str]:
        titles = [unit.title for unit in self.units]
        headings = ["", *(f"\n\n{b}\n" if b and a != b else "\n\n" for a, b in itertools.pairwise(titles))]
        return [part for heading, unit in zip(headings, self.units, strict=True) for part in (heading, unit.content)]

    @functools.cached_property
    def text(self) -> str:
        """Without the first title."""
        return "".join(self._parts)

    @property
    def as_unit(self) -> Unit:
        return Unit(self.units[0].title, self.text)

    @functools.cached_property
    def spans(self) -> list[quotes.Span]:
        """Where each unit's content stands in the text."""
        ends = np.cumsum([*map(len, self._parts)]).tolist()
        return [*zip(ends[::2], ends[1::2], strict=True)]

    def past_titles(self, start: int, end: int) -> quotes.Span:
        """A span that starts in a later unit's title starts with that unit's content."""
        first = next((first for first, last in self.spans if start < last), start)
        return max(start, first) if first < end else start, end


@dataclasses.dataclass(frozen=True)
class Response:
    marker: Marker
    text: str = ""
    span: quotes.Span | None = None
    """Where the text stands in its context, if it does."""
    complete: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Responses:
    """Between text and tokens, for one base model."""

    chat: Chat

    @functools.cached_property
    def markers(self) -> np.ndarray:
        """Their tokens, in `Marker`'s order."""
        return np.array([self.chat.encode(f"Answer{marker.value}")[-1] for marker in Marker], np.int32)

    def passage(self, context: Context) -> list[int]:
        return self.chat.start + self.chat.encode(f"Title: {context.units[0].title}\n{context.text}\nQuestion:")

    def prompt(self, question: str, history: Sequence[str] = ()) -> list[int]:
        asked, earlier = (self.chat.encode(f" {' '.join(x.split())}") for x in (question, " ".join(history[-_TURNS:])))
        del asked[_FIRST_ASKED:-_LAST_ASKED]
        before = [*self.chat.encode(" ("), *earlier[-_EARLIER:], *self.chat.encode(" ) Now:")] if history else []
        return [*before, *asked, *self.chat.encode("\nAnswer")]

    def tokens(self, marker: Marker, written: str = "") -> list[int]:
        first = int(self.markers[[*Marker].index(marker)])
        text = self.chat.encode(f" {written}")[: LONGEST_RESPONSE - 2]
        return [first] if marker is Marker.NONE else [first, *text, self.chat.stop_ids[0]]

    def parse(self, tokens: Sequence[int], context: Context, is_doubtful: bool = False) -> Response:
        """A quotation is made whole, and a doubtful fact is given as its sentence. Other text is left as it is."""
        if tokens[0] not in self.markers:
            return Response(Marker.NONE, complete=False)
        marker, written = [*Marker][self.markers.tolist().index(tokens[0])], self.chat.decode(tokens[1:]).strip()
        if marker is Marker.NONE:
            return Response(marker)
        text, complete = context.text, tokens[-1] in self.chat.stop_ids
        if marker is Marker.FACT and complete:
            span = (place := quotes.found(written, text)) and (quotes.as_passage if is_doubtful else quotes.as_fact)(
                text, *place
            )
        else:
            span = (place := quotes.expanded(written, text)) and quotes.as_passage(text, *place)
        if span is None:
            return Response(marker, written if marker is Marker.FACT and complete else "", complete=complete)
        span = context.past_titles(*span)
        return Response(marker, text[slice(*span)], span, complete)


def taught(lesson: Lesson, unit: Unit) -> tuple[Marker, str]:
    """The response that a lesson's own passage should get."""
    if not lesson.answers:
        return Marker.NONE, ""
    if lesson.yes_or_no is not None:
        return Marker.YES if lesson.yes_or_no else Marker.NO, quotes.elided(lesson.reference)
    text, answer = unit.content, lesson.answers[0]
    span = quotes.found(answer, text, max(text.find(lesson.reference), 0)) or quotes.found(answer, text)
    if span and quotes.is_long(text, *span):
        return Marker.LONG, quotes.elided(text[slice(*span)])
    return Marker.FACT, " ".join((text[slice(*span)] if span else answer).split())
