"""Picks among a question's recollections. It sees nothing but the question and what the model recalled."""

import dataclasses
from collections.abc import Mapping, Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.overlap import echoes, overlaps
from ring_jax.corpus.text.words import terms
from ring_jax.search.records import DECLINED, GENERAL, Answer, Evidence, Passage, Recollection, Verdict
from ring_jax.search.settings import Search

_SEARCH_WEIGHT = 0.4
_HOPELESS = 10.0
"""In nats below the best."""

Merits = Mapping[Recollection, float]


def relevance(question: str, unit: Unit, whole: bool = True) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question, whole))
    return len(asked & set(terms(f"{unit.title} {unit.content}", whole))) / max(len(asked), 1)


def merits_by_words(question: str, recollections: Sequence[Recollection], whole: bool = True) -> list[float]:
    """The words shared with the question, and the model's own preference. Words are weighed among verified units."""

    def shared(some: Sequence[Recollection]) -> dict[Recollection, float]:
        return dict(zip(some, overlaps(question, [found.unit for found in some], whole), strict=True)) if some else {}

    words = shared(recollections) | shared([found for found in recollections if found.source is not None])
    return [words[found] + _SEARCH_WEIGHT * found.log_prob for found in recollections]


def ranked(question: str, merits: Merits, later_wins: float = 1.0, whole: bool = True) -> list[Recollection]:
    """The best first. Verified ones come before the rest, unless one of those holds twice as much of the question.

    The best gives way to one from a later corpus that holds at least `later_wins` of the question's words that it
    holds, and that the search did not find hopeless.
    """
    if not merits:
        return []
    shares = {found: relevance(question, found.unit, whole) for found in merits}
    most = max((share for found, share in shares.items() if found.source is None), default=0)
    trusted = [found for found in merits if found.source is not None and (2 * shares[found] > most or not most)]
    pool = trusted or [found for found in merits if shares[found]] or [*merits]
    order = sorted(merits, key=lambda found: (found in pool, merits[found]), reverse=True)
    best = order[0]
    rivals = [
        found
        for found, share in zip(pool, echoes(question, best.unit, [found.unit for found in pool], whole), strict=True)
        if found.edition > best.edition and share >= later_wins and found.log_prob > best.log_prob - _HOPELESS
    ]
    first = max(rivals, key=lambda found: (found.edition, merits[found]), default=best)
    return [first, *(found for found in order if found is not first)]


def general(response: str) -> str:
    return response and GENERAL + response


def unsearched(question: str, response: str, search: Search) -> Answer:
    return Answer(question, DECLINED, declined=True) if search.decline else Answer(question, general(response))


def with_evidence(
    question: str, merits: Merits, search: Search, follows: bool = False, is_read: bool = False
) -> Answer:
    """The answer before it is read.

    A question that `follows` another asks for one more detail, and its subject's opening passage would outweigh the
    one with that detail. So there a passage gives way to any that holds all its words of the question, and more.
    """
    shares = {found: relevance(question, found.unit, search.whole_words) for found in merits}
    related = any(shares.values()) or not search.drop_unrelated
    least = search.min_relevance if search.decline and not is_read else 0
    kept = [one for one in merits if related and shares[one] >= least and (one.source is not None or search.unverified)]
    if follows:
        held = {one: set(terms(question)) & set(terms(f"{one.unit.title} {one.unit.content}")) for one in kept}
        kept = [one for one in kept if not any(held[one] < other for other in held.values())]
    if not kept:
        declined = search.decline or (
            related and bool(merits)
        )  # A garbled passage shows that it is no general request.
        return Answer(question, DECLINED if declined else "", searched=True, declined=declined)
    best = ranked(question, {found: merits[found] for found in kept}, search.later_wins, search.whole_words)[0]
    evidence, verified = Evidence(best.unit.title, best.unit.content), best.source is not None
    answer = Answer(question, "", evidence, verified, best.source, True, well_formed=best.complete, expert=best.expert)
    others = sorted((found for found in merits if found is not best), key=merits.__getitem__, reverse=True)
    candidates = tuple(Passage.of(found, merits[found]) for found in others)
    return dataclasses.replace(answer, location=best.location, candidates=candidates)


def merits_of(verdicts: Mapping[Recollection, Verdict]) -> Merits:
    return {found: verdict.merit for found, verdict in verdicts.items()}


def decided(question: str, verdicts: Mapping[Recollection, Verdict], search: Search, follows: bool = False) -> Answer:
    """Picks the evidence. Where a reader has judged it, this also quotes from it, or turns it down."""
    meant = next((verdict.respelled for verdict in verdicts.values()), None)
    is_read = any(verdict.confidence is not None for verdict in verdicts.values())
    answer = with_evidence(meant or question, merits_of(verdicts), search, follows, is_read)
    answer = dataclasses.replace(answer, question=question)
    best = next((one for one in verdicts if answer.evidence == Evidence(one.unit.title, one.unit.content)), None)
    if best is None or (verdict := verdicts[best]).confidence is None or verdict.quotation is None:
        return answer
    if verdict.confidence < search.threshold:
        nearest = Passage.of(best, verdict.merit)
        lacking = Answer(
            question, DECLINED, searched=True, declined=True, nearest=nearest, candidates=answer.candidates
        )
        answer = unsearched(question, "", search) if verdict.needless else lacking
    elif search.quote:
        start, end = verdict.quotation
        answer = dataclasses.replace(answer, answer=best.unit.content[start:end], start=start)
    return dataclasses.replace(answer, confidence=verdict.confidence, respelled=meant)
