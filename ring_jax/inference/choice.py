"""Picks among a question's recollections. It sees nothing but the question and what the model recalled."""

from collections.abc import Sequence

from ring_jax.corpus.overlap import overlaps
from ring_jax.corpus.records import Unit
from ring_jax.corpus.words import terms
from ring_jax.inference.recall import Recollection

_SEARCH_WEIGHT = 0.4


def relevance(question: str, unit: Unit) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question))
    return len(asked & set(terms(f"{unit.title} {unit.content}"))) / max(len(asked), 1)


def choose(question: str, recollections: Sequence[Recollection]) -> Recollection | None:
    """The best by shared words and by the model's own preference. A verified one beats any that is not."""
    candidates = [found for found in recollections if found.source is not None] or recollections
    if not candidates:
        return None
    shared = overlaps(question, [found.unit for found in candidates])
    return max(zip(candidates, shared, strict=True), key=lambda one: one[1] + _SEARCH_WEIGHT * one[0].log_prob)[0]
