"""A course of lessons in reading: passages, each with its own questions and with those that it is mistaken for."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from ring_jax.console import counted
from ring_jax.corpus.records import Lesson, Unit
from ring_jax.corpus.text.words import terms
from ring_jax.data.responses import Context, Marker, taught
from ring_jax.data.word_table import unit_words
from ring_jax.evaluation.matching import has_answer

_A_SITTING, _RIVALS, _QUESTIONS_AT_ONCE = 4, 6, 512
_NAME = re.compile(r"(?<=\s)(?:[A-Z][a-z]{2,}(?: [A-Z][a-z]+)*|\d{2,4})\b")
# How often each variation is drawn.
_WITH_A_NEIGHBOUR, _AS_TYPED, _AFTER_ANOTHER, _AS_A_FOLLOW_UP, _SPOILT, _TWO_AT_ONCE = 0.08, 0.4, 0.08, 0.15, 0.35, 0.3


@dataclasses.dataclass(frozen=True)
class Exercise:
    """A question on a context, with the response that it should get."""

    question: str
    history: tuple[str, ...] = ()
    marker: Marker = Marker.NONE
    written: str = ""


@dataclasses.dataclass(frozen=True)
class Sitting:
    """A few lessons on the same units."""

    units: tuple[int, ...]
    lessons: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Course:
    units: Sequence[Unit]
    lessons: Sequence[Lesson]

    def context(self, units: Sequence[int]) -> Context:
        return Context(tuple(self.units[number] for number in units))

    @functools.cached_property
    def _own(self) -> dict[tuple[int, ...], list[int]]:
        own = collections.defaultdict[tuple[int, ...], list[int]](list)
        for number, lesson in enumerate(self.lessons):
            own[(lesson.unit,) if lesson.partner is None else (lesson.partner, lesson.unit)].append(number)
        return dict(own)

    @functools.cached_property
    def sittings(self) -> list[Sitting]:
        parts = {units: -(-len(own) // _A_SITTING) for units, own in self._own.items()}
        return [
            Sitting(units, tuple(own[i :: parts[units]]))
            for units, own in self._own.items()
            for i in range(parts[units])
        ]

    @functools.cached_property
    def rivals(self) -> np.ndarray:
        """For each lesson, the units that BM25 ranks first. A unit that shares no word is -1."""
        words: dict[str, int] = collections.defaultdict(lambda: len(words))

        def matrix(texts: Iterator[list[str]]) -> tuple[list[int], list[int]]:
            rows = [[words[word] for word in text] for text in texts]
            return [row for row, own in enumerate(rows) for _ in own], [word for own in rows for word in own]

        held = matrix(map(unit_words, counted(self.units, "ranking passages for the lessons", "units")))
        asked = matrix([*{*terms(" ".join([*one.history, one.question]))}] for one in self.lessons)
        counts = scipy.sparse.csr_array((np.ones(len(held[0])), held), (len(self.units), len(words)))
        questions = scipy.sparse.csr_array((np.ones(len(asked[0])), asked), (len(self.lessons), len(words)))
        counts.data = (
            counts.data / (counts.data + 1) * np.log(1 + len(self.units) / np.bincount(counts.indices))[counts.indices]
        )
        best = np.full((len(self.lessons), _RIVALS), -1)
        for first in range(0, len(self.lessons), _QUESTIONS_AT_ONCE):
            scores = (questions[first : first + _QUESTIONS_AT_ONCE] @ counts.T).tocsr()
            for row, start, end in zip(best[first:], scores.indptr, scores.indptr[1:], strict=False):
                order = np.lexsort((scores.indices[start:end], -scores.data[start:end].round(6)))[:_RIVALS]
                row[: len(order)] = scores.indices[start:end][order]
        return best

    @functools.cached_property
    def _mistaken_for(self) -> dict[int, list[tuple[int, int]]]:
        """For each unit, the lessons that rank it high, each with that rank."""
        found = collections.defaultdict(list)
        for lesson, rivals in enumerate(self.rivals.tolist()):
            for rank, unit in enumerate(rivals):
                found[unit].append((lesson, rank))
        return dict(found)

    def lacks(self, units: Sequence[int], lesson: Lesson) -> bool:
        """Whether these units are known not to answer. Other words for the answer would go unnoticed."""
        if lesson.unit in units:
            return not lesson.answers or (
                lesson.partner is not None and lesson.partner not in units and "; " in lesson.answers[0]
            )
        if lesson.yes_or_no is not None and any(
            self.units[unit].source == self.units[lesson.unit].source for unit in units
        ):
            return False
        golds = [lesson.reference] if lesson.yes_or_no is not None else lesson.answers
        return not any(has_answer(f"{self.units[unit].title}\n{self.units[unit].content}", golds) for unit in units)

    def exercises(self, sitting: Sitting, rng: np.random.Generator) -> tuple[Context, Iterator[Exercise]]:
        """The sitting's own, and then ever less apt ones, for as long as the caller has room."""
        units = sitting.units
        if len(units) == 1 and (near := self._neighbours(units[0])) and rng.random() < _WITH_A_NEIGHBOUR:
            units = tuple(sorted([*units, int(rng.choice(near))]))
        return self.context(units), (self._varied(one, rng) for one in self._exercises(sitting, units, rng))

    def _exercises(self, sitting: Sitting, units: tuple[int, ...], rng: np.random.Generator) -> Iterator[Exercise]:
        own = [self._exercise(self.lessons[number], rng) for number in sitting.lessons]
        yield from own
        answered = [one for one in own if one.marker is not Marker.NONE]
        if len(units) > 1:  # Each of the units still answers its own questions, alone or two at once.
            alone = [rng.choice(self._own[unit,]) for unit in units if (unit,) in self._own]
            each = [self._exercise(self.lessons[number], rng) for number in alone]
            facts = [one for one in each if one.marker is Marker.FACT and not one.history]
            if len(facts) == 2 and rng.random() < _TWO_AT_ONCE:
                both = f"{facts[0].question.rstrip('?')}, and {facts[1].question[0].lower()}{facts[1].question[1:]}"
                yield Exercise(both, (), Marker.FACT, f"{facts[0].written}; {facts[1].written}")
            yield from (one for number, one in zip(alone, each, strict=True) if number not in sitting.lessons)
        if answered and rng.random() < _SPOILT:
            yield from self._spoilt(answered[rng.integers(len(answered))], units, rng)

        mistaken = [pair for unit in units for pair in self._mistaken_for.get(unit, ())]
        near = [
            (number, 3) for unit in units for other in self._neighbours(unit) for number in self._own.get((other,), ())
        ]
        # A question that needs a second passage is the one that its first is most easily taken to answer.
        halves = [(number, 0) for pair, own in self._pairs.get(units, {}).items() for number in own]
        ranks = dict(sorted(mistaken + near + halves, key=lambda pair: -pair[1]))
        for number in sorted(ranks, key=lambda number: ranks[number] + 6 * rng.random()):
            if number not in sitting.lessons and self.lacks(units, lesson := self.lessons[number]):
                after_own = answered and not lesson.history and rng.random() < _AFTER_ANOTHER
                yield Exercise(lesson.question, (answered[0].question,) if after_own else lesson.history)

    @functools.cached_property
    def _pairs(self) -> dict[tuple[int, ...], dict[tuple[int, ...], list[int]]]:
        pairs: dict[tuple[int, ...], dict[tuple[int, ...], list[int]]] = collections.defaultdict(dict)
        for units, own in self._own.items():
            for unit in units if len(units) > 1 else ():
                pairs[unit,][units] = own
        return pairs

    def _neighbours(self, unit: int) -> list[int]:
        near = (other for other in (unit - 1, unit + 1) if 0 <= other < len(self.units))
        return [other for other in near if self.units[other].source == self.units[unit].source]

    def lessons_near(self, lesson: Lesson) -> list[Lesson]:
        """The others on its unit, and on those beside it."""
        near = (n for unit in (lesson.unit, *self._neighbours(lesson.unit)) for n in self._own.get((unit,), ()))
        return [one for one in map(self.lessons.__getitem__, near) if one.question != lesson.question]

    @functools.cached_property
    def _by_question(self) -> dict[str, Lesson]:
        return {lesson.question: lesson for lesson in self.lessons}

    def lesson_asking(self, question: str) -> Lesson | None:
        return self._by_question.get(question)

    def follow_up(self, lesson: Lesson, rng: np.random.Generator) -> tuple[str, Lesson] | None:
        """Its question with "it" for the title, and another lesson to come before it that names the title."""
        title, question = self.units[lesson.unit].title, lesson.question
        subject = re.compile(rf"(?:\bthe )?{re.escape(title)}\b", re.I)
        if (
            len(title) <= 3
            or not subject.search(question)
            or re.search(rf"\b(?:an?|my) {subject.pattern}", question, re.I)
        ):
            return None
        earlier = [one for one in self.lessons_near(lesson) if subject.search(one.question)]
        return (subject.sub("it", question), earlier[rng.integers(len(earlier))]) if earlier else None

    def _exercise(self, lesson: Lesson, rng: np.random.Generator) -> Exercise:
        unit, question, history = self.units[lesson.unit], lesson.question, lesson.history
        if (
            not history
            and len(unit.title) > 3
            and rng.random() < _AS_A_FOLLOW_UP
            and (made := self.follow_up(lesson, rng))
        ):
            question, history = made[0], (made[1].question,)
        return Exercise(question, history, *taught(lesson, unit))

    def _spoilt(self, exercise: Exercise, units: Sequence[int], rng: np.random.Generator) -> list[Exercise]:
        """The question with one of the passage's names or numbers swapped for one that the passage lacks."""
        text = " ".join(f"{self.units[unit].title} {self.units[unit].content}" for unit in units)
        names = [name for name in _NAME.findall(exercise.question) if name in text]
        if not names or exercise.marker in (Marker.YES, Marker.NO):
            return []
        name, other = (
            names[rng.integers(len(names))],
            self.units[(units[0] + int(rng.integers(-20, 21))) % len(self.units)],
        )
        swaps = [one for one in _NAME.findall(other.content) if one not in text and one.isdigit() == name.isdigit()]
        return (
            [Exercise(exercise.question.replace(name, swaps[rng.integers(len(swaps))]), exercise.history)]
            if swaps
            else []
        )

    def _varied(self, exercise: Exercise, rng: np.random.Generator) -> Exercise:
        """As people type into a search box; and after a question on something else."""
        question, history = exercise.question, exercise.history
        if rng.random() < _AS_TYPED:
            question = question.lower().rstrip("?. ")
        if not history and rng.random() < _AFTER_ANOTHER:
            history = (self.lessons[int(rng.integers(len(self.lessons)))].question,)
        return dataclasses.replace(exercise, question=question, history=history)
