"""Questions as lessons in reading. Beside spans, those are yes or no, no answer, a follow-up, and two passages."""

import dataclasses
from collections.abc import Callable, Sequence

from ring_jax.corpus.questions.alignment import align_each
from ring_jax.corpus.records import Lesson, Question, Unit, yes_or_no
from ring_jax.corpus.text.overlap import key_sentence, overlaps

UnitsOf = Callable[[str], Sequence[int] | None]


def is_plain(question: Question) -> bool:
    """Whether a `Triple` can say all of it."""
    is_span = question.answers and (yes_or_no(question.answers) is None or question.document is None)
    return (
        not question.question
        or (bool(is_span) and not question.history)
        or (not question.answers and not question.document)
    )


def lessons_of(questions: Sequence[Question], units: Sequence[Unit], units_of: UnitsOf) -> list[Lesson]:
    """In the questions' order, less those that cannot be tied to a unit."""

    def nearest(question: Question, document: str | None) -> int | None:
        numbers = units_of(document) if document and question.question else None
        scores = overlaps(question.question, [units[number] for number in numbers]) if numbers else []
        return numbers[scores.index(max(scores))] if numbers else None

    def to_find(question: Question) -> Question:
        if yes_or_no(question.answers) is None:
            return question
        return dataclasses.replace(question, answers=(question.reference,) if question.reference else ())

    aligned, lessons = align_each(map(to_find, questions), units, units_of)[0], []
    for at, one in enumerate(questions):
        is_span = bool(one.answers) and yes_or_no(one.answers) is None
        if triple := aligned.get(at):
            answers = tuple(dict.fromkeys([triple.answer, *one.answers])) if is_span else one.answers
            others = [document for document in one.documents if document != one.document]
            partner = nearest(one, others[0]) if len(others) == 1 else None
            lessons.append(
                Lesson(one.question, answers, triple.reference, triple.unit, one.history, partner, one.standalone)
            )
        elif not is_span and (unit := nearest(one, one.document)) is not None:
            sentence = key_sentence(one.question, units[unit]) if one.answers else ""
            if sentence or not one.answers:
                lessons.append(Lesson(one.question, one.answers, sentence, unit, one.history, None, one.standalone))
    return lessons
