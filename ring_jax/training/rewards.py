"""RL's rewards: format, search and answer."""

import dataclasses
from collections.abc import Sequence

from ring_jax.corpus.records import Triple, Unit
from ring_jax.corpus.text import markup
from ring_jax.scoring.judges import Case, Judge
from ring_jax.scoring.matching import substring_overlap


@dataclasses.dataclass(frozen=True)
class RewardWeights:
    format: float = 0.1
    answer: float = 1.0
    search: float = 1.0
    title: float = 0.8
    content: float = 0.8
    exact: float = 1.0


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
