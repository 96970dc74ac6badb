"""The paper's recipe has no reader, so this picks among recitals by their words. It sees no stored text."""

import dataclasses
from collections.abc import Sequence

from ring_jax.answering.records import DECLINED, GENERAL, Answer, Candidate, Passage
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.overlap import echoes, overlaps
from ring_jax.corpus.text.words import terms
from ring_jax.settings.answering import Search

_SEARCH_WEIGHT = 0.4
_HOPELESS = 10.0
"""In nats below the best."""


def relevance(question: str, unit: Unit) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question))
    return len(asked & set(terms(f"{unit.title} {unit.content}"))) / max(len(asked), 1)


def ranked(question: str, candidates: Sequence[Candidate], search: Search) -> list[Candidate]:
    """The best first, by the words shared with the question and the model's own preference.

    Verified ones come before the rest, unless one of those holds twice as much of the question. The best gives way to
    one from a later corpus that holds at least `later_wins` of the question's words that it holds, and that the search
    did not find hopeless.
    """

    def shared(some: Sequence[Candidate]) -> dict[Candidate, float]:
        return dict(zip(some, overlaps(question, [one.unit for one in some]), strict=True)) if some else {}

    words = shared(candidates) | shared([one for one in candidates if one.verified])
    scored = [dataclasses.replace(one, merit=words[one] + _SEARCH_WEIGHT * one.score) for one in candidates]
    if not scored:
        return []
    shares = {one: relevance(question, one.unit) for one in scored}
    most = max((share for one, share in shares.items() if not one.verified), default=0)
    trusted = [one for one in scored if one.verified and (2 * shares[one] > most or not most)]
    pool = trusted or [one for one in scored if shares[one]] or scored
    order = sorted(scored, key=lambda one: (one in pool, one.merit), reverse=True)
    best = order[0]
    rivals = [
        one
        for one, share in zip(pool, echoes(question, best.unit, [one.unit for one in pool]), strict=True)
        if one.edition > best.edition and share >= search.later_wins and one.score > best.score - _HOPELESS
    ]
    first = max(rivals, key=lambda one: (one.edition, one.merit), default=best)
    return [first, *(one for one in order if one is not first)]


def general(response: str) -> str:
    return response and GENERAL + response


def unsearched(question: str, response: str, search: Search) -> Answer:
    return Answer(question, DECLINED, declined=True) if search.decline else Answer(question, general(response))


def with_evidence(question: str, candidates: Sequence[Candidate], search: Search) -> Answer:
    """The answer before it is written."""
    shares = {one: relevance(question, one.unit) for one in candidates}
    related = any(shares.values()) or not search.drop_unrelated
    least = search.min_relevance if search.decline else 0
    kept = [one for one in candidates if related and shares[one] >= least and (one.verified or search.unverified)]
    if not kept:
        # A garbled passage shows that it is no general request.
        declined = search.decline or (related and bool(candidates))
        return Answer(question, DECLINED if declined else "", searched=True, declined=declined)
    best = ranked(question, kept, search)[0]
    others = tuple(Passage.of(one) for one in ranked(question, candidates, search) if one != best)
    return dataclasses.replace(Answer.resting_on(question, best), candidates=others)
