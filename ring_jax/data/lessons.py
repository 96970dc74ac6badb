"""What teaches the reader: requests, each with the passages that a search would bring for it."""

import dataclasses
import json
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ring_jax.bundled import BUNDLED
from ring_jax.corpus.questions.cloze import make_cloze
from ring_jax.corpus.records import Instruction, Triple, Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.units import sentence_around
from ring_jax.data.finding import WORDS, question_codes, starting_rows
from ring_jax.model.index import LEAST_SHARE, unit_scores
from ring_jax.model.reader import Kind

CANDIDATES = 4
_MARGIN = 3.0
_POOL = 4096
"""Rivals are sought among this many of the corpus's units, so a larger corpus costs no more."""
_AT_ONCE = 64
_OWN_WEIGHT, _CLOZE_WEIGHT, _LACKING_WEIGHT, _UNRELATED_WEIGHT = 3.0, 0.5, 0.5, 1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    unit: Unit
    score: float
    share: float
    number: int = -1
    """Its place in the user's corpus, if it is from there."""
    opens: bool = False


@dataclasses.dataclass(frozen=True)
class Lesson:
    question: str
    kind: Kind
    candidates: tuple[Candidate, ...]
    """If one is known to answer, it is the first."""
    answer: str = ""
    reference: str = ""
    weight: float = 1.0


class _Shelf:
    """Units behind a finder that is fitted afresh, so that lessons do not depend on how far training has come."""

    def __init__(self, units: Sequence[Unit], numbers: Sequence[int] = (), opens: Sequence[bool] = ()) -> None:
        self._units, self._numbers, self._opens = units, numbers or [-1] * len(units), opens or [False] * len(units)
        self._rows = starting_rows(units)

    def ranked(self, questions: Sequence[str], known: Sequence[int | None]) -> Iterator[list[Candidate]]:
        """For each question, the unit that is `known` for it, if any, and then the best of the others."""
        for start in range(0, len(questions), _AT_ONCE):
            with jax.default_device(jax.local_devices()[0]):
                codes = question_codes(questions[start : start + _AT_ONCE], _AT_ONCE, WORDS)
                found = jax.device_get(jax.jit(unit_scores)([self._rows], codes))
            for scores, total, first in zip(*found, known[start : start + _AT_ONCE], strict=False):
                best = np.argsort(-scores, kind="stable")[: 4 * CANDIDATES].tolist()
                yield [
                    Candidate(self._units[i], scores[i], scores[i] / max(total, 1e-9), self._numbers[i], self._opens[i])
                    for i in (best if first is None else dict.fromkeys([first, *best]))
                ]


def _close(found: Sequence[Candidate], most: int = CANDIDATES) -> tuple[Candidate, ...]:
    """The first, and those that a search would recite with it."""
    least = max(one.score for one in found) - _MARGIN
    return found[0], *[one for one in found[1:] if one.score >= least and one.share >= LEAST_SHARE][: most - 1]


def _without_its_document(lesson: Lesson, found: Sequence[Candidate]) -> list[Lesson]:
    """The same question, with what a search would bring if the corpus lacked the answer."""
    for one in found:
        if one.unit.source != found[0].unit.source and lesson.answer.casefold() not in one.unit.content.casefold():
            unrelated = Lesson(lesson.question, Kind.UNRELATED, (one,), weight=_UNRELATED_WEIGHT * lesson.weight**0.5)
            return [unrelated] * bool(one.share >= LEAST_SHARE)
    return []


def bundled_lessons(passages: int, general: Sequence[Instruction], rng: np.random.Generator) -> list[Lesson]:
    """On some of the bundled passages, and on general requests that share words with them."""
    rows = [json.loads(line) for line in (BUNDLED / "reading.jsonl").read_text(encoding="utf-8").splitlines()][
        :passages
    ]
    if not rows:
        return []
    shelf = _Shelf([Unit(row["title"], row["content"], f"(lesson {i})") for i, row in enumerate(rows)])
    asked = [(question, answer, i) for i, row in enumerate(rows) for question, answer in row["answered"]]
    asked += [(question, "", i) for i, row in enumerate(rows) for question in row["unanswered"]]
    questions, answers, known = zip(*asked, strict=True)
    lessons = []
    for question, answer, found in zip(questions, answers, shelf.ranked(questions, known), strict=True):
        if answer:
            lessons.append(Lesson(question, Kind.ANSWERS, close := _close(found, 2), answer, answer))
            lessons += _without_its_document(lessons[-1], close)
        else:
            lessons.append(Lesson(question, Kind.LACKS, (found[0],), weight=_LACKING_WEIGHT))
    prompts = [general[i].prompt for i in rng.permutation(len(general))[: 2 * len(rows)].tolist()]
    needless = [
        Lesson(prompt, Kind.NEEDLESS, (found[0],))
        for prompt, found in zip(prompts, shelf.ranked(prompts, [None] * len(prompts)), strict=True)
        if found[0].share >= LEAST_SHARE  # No other reaches the reader.
    ]
    return lessons + needless[: len(rows)]


def own_lessons(
    data: Prepared, opens: np.ndarray, questions: int, cloze: int, rng: np.random.Generator
) -> list[Lesson]:
    """On the user's corpus: some of the training questions, and cloze questions to make up `cloze` lessons."""
    triples = [data.train[i] for i in rng.permutation(len(data.train))[:questions].tolist()]
    for number in rng.permutation(data.searchable)[: max(cloze - len(triples), 0)].tolist():
        content, (question, start, end) = data.units[number].content, make_cloze(data.units[number], rng)
        triples.append(Triple(question, content[start:end], sentence_around(content, start, end), number, "probe"))
    triples = [triple for triple in triples if triple.answer.casefold() in data.units[triple.unit].content.casefold()]
    if not triples:
        return []
    near = {i for triple in triples for i in range(max(triple.unit - 2, 0), min(triple.unit + 3, len(data.units)))}
    numbers = sorted(near | {*rng.permutation(len(data.units))[:_POOL].tolist()})
    shelf = _Shelf([data.units[i] for i in numbers], numbers, opens[numbers].tolist())
    known = np.searchsorted(numbers, [triple.unit for triple in triples]).tolist()
    lessons = []
    for triple, found in zip(triples, shelf.ranked([triple.question for triple in triples], known), strict=True):
        made = triple.origin == "probe"
        candidates, weight = ((found[0],), _CLOZE_WEIGHT) if made else (_close(found), _OWN_WEIGHT)
        lessons.append(Lesson(triple.question, Kind.ANSWERS, candidates, triple.answer, triple.reference, weight))
        lessons += [] if made else _without_its_document(lessons[-1], found)
    return lessons
