"""Picks among a question's recollections. It sees nothing but the question and what the model recalled."""

import collections
import math
from collections.abc import Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.words import terms
from ring_jax.inference.recall import Recollection

_SATURATION, _LENGTH_NORMALISATION = 1.2, 0.5
_SEARCH_WEIGHT = 0.25


def relevance(question: str, unit: Unit) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question))
    return len(asked & set(_terms(unit))) / max(len(asked), 1)


def choose(question: str, recollections: Sequence[Recollection]) -> Recollection | None:
    """The best by BM25 among these few, plus the model's own preference. A verified one beats any that is not."""
    candidates = [found for found in recollections if found.source is not None] or recollections
    if not candidates:
        return None
    counts = [collections.Counter(_terms(found.unit)) for found in candidates]
    mean_length = max(sum(count.total() for count in counts) / len(counts), 1)
    rarity = {
        term: math.log((len(counts) + 1) / (sum(term in count for count in counts) + 0.5)) + 1
        for term in sorted(set(terms(question)))
    }

    def score(index: int) -> float:
        count = counts[index]
        half = _SATURATION * (1 + _LENGTH_NORMALISATION * (count.total() / mean_length - 1))
        overlap = sum(
            weight * count[term] * (1 + _SATURATION) / (count[term] + half) for term, weight in rarity.items()
        )
        return overlap + _SEARCH_WEIGHT * candidates[index].log_prob

    return candidates[max(range(len(candidates)), key=score)]


def _terms(unit: Unit) -> list[str]:
    return terms(f"{unit.title} {unit.content}")
