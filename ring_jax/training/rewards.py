"""RL's rewards: format, search and answer."""

import dataclasses
from collections.abc import Sequence

from ring_jax.corpus.records import Lesson, Triple, Unit
from ring_jax.corpus.text import markup, quotes
from ring_jax.data.responses import Context, Marker, Response, taught
from ring_jax.evaluation.judges import Case, Judge
from ring_jax.evaluation.matching import f1, substring_overlap
from ring_jax.settings.training import RewardWeights


@dataclasses.dataclass(frozen=True)
class Rollout:
    triple: Triple
    gold: Unit
    text: str


def score(rollouts: Sequence[Rollout], weights: RewardWeights, judge: Judge) -> list[dict[str, float] | None]:
    """Each rollout's rewards by name, with their `total`. None where the judge failed: that is not a wrong answer."""
    responses = [markup.parse(rollout.text) for rollout in rollouts]
    answered = [i for i, response in enumerate(responses) if response.searched and response.answer]
    cases = [
        Case(rollouts[i].triple.question, (rollouts[i].triple.answer,), responses[i].answer, rollouts[i].gold.content)
        for i in answered
    ]
    verdicts = dict(zip(answered, judge(cases) if cases else [], strict=True))
    return [
        None if verdicts.get(i, False) is None else _rewards(rollout, response, bool(verdicts.get(i)), weights)
        for i, (rollout, response) in enumerate(zip(rollouts, responses, strict=True))
    ]


def search_rewards(recalled: Unit | None, gold: Unit, reference: str, weights: RewardWeights) -> dict[str, float]:
    title = content = exact = 0.0
    if recalled:
        title, content = (
            substring_overlap(recalled.title, gold.title),
            substring_overlap(recalled.content, gold.content),
        )
        exact = float(reference in recalled.content)
    search = weights.title * title + weights.content * content + weights.exact * exact
    return {"title": title, "content": content, "exact": exact, "search": search}


def _rewards(rollout: Rollout, response: markup.Response, right: bool, weights: RewardWeights) -> dict[str, float]:
    parts = search_rewards(response.evidence, rollout.gold, rollout.triple.reference, weights)
    total = weights.format * response.well_formed + weights.answer * right + weights.search * parts.pop("search")
    return {"format": float(response.well_formed), **parts, "answer": float(right), "total": total}


@dataclasses.dataclass(frozen=True)
class Attempt:
    """A response of the default recipe: the candidate that was `picked`, and what was written after it."""

    lesson: Lesson
    gold: Context
    picked: Context
    response: Response

    @property
    def can_answer(self) -> bool:
        return bool(self.lesson.answers) and self.picked == self.gold


def score_attempts(attempts: Sequence[Attempt], weights: RewardWeights, judge: Judge) -> list[dict[str, float] | None]:
    """As `score`. Where the picked passage does not answer, the right answer is to say so."""
    spans = [
        i for i, one in enumerate(attempts) if one.can_answer and one.lesson.yes_or_no is None and one.response.text
    ]
    cases = [Case(one.lesson.question, _golds(one), one.response.text) for one in map(attempts.__getitem__, spans)]
    holds = dict(zip(spans, judge(cases) if cases else [], strict=True))
    return [
        None if (held := holds.get(i, False)) is None else _attempt_rewards(one, held, weights)
        for i, one in enumerate(attempts)
    ]


def _golds(attempt: Attempt) -> list[str]:
    """With the whole sentence or block, where that is how the first is to be given."""
    lesson, unit = attempt.lesson, attempt.gold.units[-1]
    marker, written = taught(lesson, unit)
    span = quotes.expanded(written, unit.content) if marker is not Marker.FACT else None
    return [*lesson.answers, *([unit.content[slice(*quotes.as_passage(unit.content, *span))]] if span else [])]


def _attempt_rewards(attempt: Attempt, holds: bool, weights: RewardWeights) -> dict[str, float]:
    lesson, response = attempt.lesson, attempt.response
    if not attempt.can_answer:
        answer = float(response.marker is Marker.NONE and response.complete)
    elif lesson.yes_or_no is not None:
        is_right = response.marker is (Marker.YES if lesson.yes_or_no else Marker.NO)
        answer = (is_right + f1(response.text, [lesson.reference])) / 2
    else:
        answer = weights.holds * holds + (1 - weights.holds) * f1(response.text, _golds(attempt))
    units = attempt.picked.units[-1], attempt.gold.units[-1]
    search = search_rewards(*units, lesson.reference, weights)["search"] if lesson.answers else 0.0
    total = weights.format * response.complete + weights.answer * answer + weights.search * search
    return {"format": float(response.complete), "answer": answer, "search": search, "total": total}
