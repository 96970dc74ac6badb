"""Lessons in searching: questions, conversations, second hops, and scraps of the units themselves."""

import dataclasses
import re

import numpy as np

from ring_jax.corpus.records import Lesson, Unit
from ring_jax.corpus.text.words import is_unspaced
from ring_jax.data.lessons import Course

# How often each variation is drawn.
_AS_TYPED, _MISSPELT, _PADDED, _AFTER_ANOTHER, _AFTER_ITS_LIKE, _AS_A_FOLLOW_UP = 0.4, 0.06, 0.12, 0.14, 0.06, 0.5
_LONG_SCRAP, _TITLED = 0.08, 0.3
_PADDING = (
    "Tell me {}",
    "Can you explain {}",
    "I'd like to know {}",
    "Please find out {}",
    "Quick question: {}",
    "Hi, I am new to this and could use some help. {} Thanks in advance!",
    "I have tried everything I can think of, and nothing works. {}",
    "{} Any ideas?",
    "{} Answer briefly, please.",
    "Sorry to bother you again, but {}",
    "According to the documentation, {}",
    "We are having an issue that my colleague asked me to look into. {} Has anyone seen this before?",
)


@dataclasses.dataclass(frozen=True)
class Sought:
    """One search, with what it should come to."""

    question: str
    meant: str
    """The query is to be the embedder's vector for this."""
    unit: int
    earlier: tuple[str, ...] = ()
    reply: str = ""
    recalled: tuple[Unit, ...] = ()
    is_scrap: bool = False
    """It is cut from its unit, so it says nothing of which words of a question a unit has."""


def scrap(unit: Unit, number: int, rng: np.random.Generator) -> Sought:
    gap = "" if is_unspaced(unit.content) else " "
    words = unit.content.split() if gap else [*unit.content]
    count = int(rng.integers(20, 50) if rng.random() < _LONG_SCRAP else rng.integers(3, 13)) * (1 if gap else 2)
    start = int(rng.integers(max(len(words) - count, 0) + 1))
    title = unit.title.rpartition(" > ")[2] if rng.random() < _TITLED else ""
    text = f"{title} {gap.join(words[start : start + count])}".strip()[:320]
    return Sought(text.lower() if rng.random() < _AS_TYPED else text, text, number, is_scrap=True)


def asked(course: Course, lesson: Lesson, rng: np.random.Generator) -> Sought:
    """As it is, or as one of the ways in which people ask."""
    question, earlier = lesson.question, lesson.history
    meant, reply = lesson.standalone or " ".join([*earlier[-1:], question]), ""
    if not earlier:
        draw, before = rng.random(), None
        if (follow_up := course.follow_up(lesson, rng)) and rng.random() < _AS_A_FOLLOW_UP:
            question, before = follow_up
        elif draw < _AFTER_ANOTHER:
            before = _any(course, rng)
        elif draw < _AFTER_ANOTHER + _AFTER_ITS_LIKE and (alike := course.lessons_near(lesson)):
            before = alike[rng.integers(len(alike))]
        if before:
            earlier, reply = (before.question,), " ".join(before.answers[:1])
    elif found := course.lesson_asking(earlier[-1]):
        reply = " ".join(found.answers[:1])
    if earlier and rng.random() < 0.3:
        earlier = (_any(course, rng).question, *earlier)
    if rng.random() < _PADDED:
        question = _PADDING[rng.integers(len(_PADDING))].format(question)
    if rng.random() < _AS_TYPED:
        question = question.lower().rstrip("?. ")
    if rng.random() < _MISSPELT:
        question = misspelt(question, rng)
    return Sought(question, meant, lesson.unit, earlier, reply if rng.random() < 0.8 else "")


def second_hop(course: Course, lesson: Lesson, rng: np.random.Generator) -> Sought:
    """The first search may have found either of its two units."""
    assert lesson.partner is not None
    known, wanted = (lesson.partner, lesson.unit) if rng.random() < 0.7 else (lesson.unit, lesson.partner)
    question, unit = lesson.question.lower() if rng.random() < _AS_TYPED else lesson.question, course.units[wanted]
    return Sought(question, f"{unit.title}\n{unit.content[:200]}", wanted, recalled=(course.units[known],))


def misspelt(question: str, rng: np.random.Generator) -> str:
    """With two letters of one long word swapped, or one left out."""
    if not (words := [*re.finditer(r"[^\W\d_]{5,}", question)]):
        return question
    word = words[rng.integers(len(words))]
    at = int(rng.integers(word.start() + 1, word.end() - 1))
    return question[:at] + question[at + 1] + (question[at] if rng.random() < 0.5 else "") + question[at + 2 :]


def _any(course: Course, rng: np.random.Generator) -> Lesson:
    return course.lessons[int(rng.integers(len(course.lessons)))]
