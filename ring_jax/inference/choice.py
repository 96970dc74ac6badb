"""Picks among a question's recollections. It sees nothing but the question and what the model recalled."""

import collections
import itertools
import math
from collections.abc import Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.units import sentence_spans
from ring_jax.corpus.words import terms
from ring_jax.inference.recall import Recollection

_SATURATION, _LENGTH_NORMALISATION = 1.2, 0.5
_PAIR_WEIGHT, _SEARCH_WEIGHT = 3.0, 0.4


def relevance(question: str, unit: Unit) -> float:
    """The share of the question's content words that the unit holds."""
    asked = set(terms(question))
    return len(asked & set(terms(f"{unit.title} {unit.content}"))) / max(len(asked), 1)


def choose(question: str, recollections: Sequence[Recollection]) -> Recollection | None:
    """The best by shared words and by the model's own preference. A verified one beats any that is not."""
    candidates = [found for found in recollections if found.source is not None] or recollections
    if not candidates:
        return None
    overlaps = _overlaps(terms(question), [found.unit for found in candidates])
    return max(zip(candidates, overlaps, strict=True), key=lambda one: one[1] + _SEARCH_WEIGHT * one[0].log_prob)[0]


def _overlaps(asked: list[str], units: Sequence[Unit]) -> list[float]:
    """BM25 among these few units, with more for words that share a sentence or stand side by side as asked."""
    counts = [collections.Counter(terms(f"{unit.title} {unit.content}")) for unit in units]
    mean_length = max(sum(count.total() for count in counts) / len(counts), 1)
    rarity = {term: math.log((len(units) + 1) / (sum(term in count for count in counts) + 0.5)) + 1 for term in asked}

    def overlap(unit: Unit, count: collections.Counter[str]) -> float:
        half = _SATURATION * (1 + _LENGTH_NORMALISATION * (count.total() / mean_length - 1))
        bm25 = sum(weight * count[term] * (1 + _SATURATION) / (count[term] + half) for term, weight in rarity.items())
        sentences = (terms(f"{unit.title} {unit.content[start:end]}") for start, end in sentence_spans(unit.content))
        together = max((sum(w for term, w in rarity.items() if term in words) for words in sentences), default=0)
        pairs = set(itertools.pairwise(asked)) & set(itertools.pairwise(terms(unit.content)))
        return bm25 + together + _PAIR_WEIGHT * len(pairs)

    return [*map(overlap, units, counts)]
