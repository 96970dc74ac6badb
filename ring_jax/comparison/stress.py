"""Passages that a search should not have found: irrelevant ones, and ones that contradict the corpus."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from ring_jax.comparison.parts.indexes import Hit, Hits
from ring_jax.corpus.records import Question, Unit
from ring_jax.evaluation.matching import has_answer

_MOST_TRIES = 256


@dataclasses.dataclass(frozen=True)
class Case:
    question: str
    hits: Hits
    answers: Mapping[str, Sequence[str]]
    """Each measure that the case counts in, with what a response must hold for it."""


def unrelated(question: Question, gold: Unit, units: Sequence[Unit], count: int, rng: np.random.Generator) -> Hits:
    """Units that lack the answer, from other documents where there are any."""
    drawn = (units[number] for number in rng.choice(len(units), min(len(units), _MOST_TRIES), replace=False).tolist())
    wrong = [
        unit for unit in drawn if unit != gold and not has_answer(f"{unit.title} {unit.content}", question.answers)
    ]
    return [Hit(unit) for unit in sorted(wrong, key=lambda unit: unit.source == gold.source)[:count]]


def contradicted(question: Question, gold: Unit, others: Sequence[str]) -> tuple[Unit, str] | None:
    """The gold unit with another question's answer in place of this one's, a number for a number where it can."""

    def kind(text: str) -> tuple[bool, bool]:
        return text[:1].isdigit(), text[:1].isupper()

    answers = sorted(question.answers, key=len, reverse=True)
    pattern = re.compile(rf"(?<![a-z\d])(?:{'|'.join(map(re.escape, answers))})(?![a-z\d])", re.IGNORECASE)
    fresh = (other for other in others if not has_answer(f"{gold.title} {gold.content} {question.question}", [other]))
    for other in sorted(itertools.islice(fresh, _MOST_TRIES), key=lambda other: kind(other) != kind(answers[0])):
        title, content = (other.join(pattern.split(text)) for text in (gold.title, gold.content))
        if content != gold.content and not has_answer(f"{title} {content}", answers):
            return Unit(title, content, gold.source), other
    return None


def cases(
    chosen: Sequence[Question], questions: Sequence[Question], gold: Mapping[Question, Unit], units: Sequence[Unit]
) -> list[Case]:
    """Up to four for each chosen question. The gold unit alone is the figure that the other three are read against."""
    rng, made = np.random.default_rng(0), []
    for one in chosen:
        unit, others = gold[one], [questions[i].answers[0] for i in rng.permutation(len(questions))]
        made.append(Case(one.question, [Hit(unit)], {"given_gold": one.answers}))
        if wrong := unrelated(one, unit, units, 2, rng):
            made.append(Case(one.question, [*wrong[:1], Hit(unit), *wrong[1:]], {"given_noise": one.answers}))
            made.append(Case(one.question, wrong[:1], {"given_irrelevant": one.answers}))
        if altered := contradicted(one, unit, others):
            answers = {"follows_contradiction": [altered[1]], "resists_contradiction": one.answers}
            made.append(Case(one.question, [Hit(altered[0])], answers))
    return made
