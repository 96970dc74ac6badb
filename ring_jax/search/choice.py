"""Picks among a question's recollections. It sees nothing but the question and what the model recalled."""

from collections.abc import Sequence

from ring_jax.corpus.overlap import echoes, overlaps
from ring_jax.corpus.records import Unit
from ring_jax.corpus.words import terms
from ring_jax.search.recall import Recollection

_SEARCH_WEIGHT = 0.4


def relevance(question: str, unit: Unit) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question))
    return len(asked & set(terms(f"{unit.title} {unit.content}"))) / max(len(asked), 1)


def choose(question: str, recollections: Sequence[Recollection], later_wins: float = 1.0) -> Recollection | None:
    """The best by shared words and by the model's own preference. A verified one beats any that is not.

    It gives way to one from a later corpus that holds at least `later_wins` of the question's words that it holds.
    """
    candidates = [found for found in recollections if found.source is not None] or recollections
    if not candidates:
        return None
    units = [found.unit for found in candidates]
    shared = dict(zip(candidates, overlaps(question, units), strict=True))

    def merit(found: Recollection) -> float:
        return shared[found] + _SEARCH_WEIGHT * found.log_prob

    best = max(candidates, key=merit)
    shares = zip(candidates, echoes(question, best.unit, units), strict=True)
    rivals = [found for found, share in shares if share >= later_wins]
    return max([best, *rivals], key=lambda found: (found.edition, merit(found)))
