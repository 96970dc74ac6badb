"""Ranks a few passages, or the sentences of one, by the words that they share with a question."""

import collections
import itertools
import math
from collections.abc import Container, Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.units import sentence_spans
from ring_jax.corpus.text.words import terms

_SATURATION, _LENGTH_NORMALISATION, _PAIR_WEIGHT = 1.2, 0.5, 3.0


def _rarities(asked: Sequence[str], counts: Sequence[Container[str]]) -> dict[str, float]:
    return {term: math.log((len(counts) + 1) / (sum(term in count for count in counts) + 0.5)) + 1 for term in asked}


def echoes(question: str, unit: Unit, units: Sequence[Unit]) -> list[float]:
    """Of the question's words that `unit` holds, the share that each of `units` holds too. Rare words count more."""
    own, *others = (set(terms(f"{one.title} {one.content}")) for one in (unit, *units))
    rarity = _rarities([term for term in terms(question) if term in own], others)
    return [sum(rarity[term] for term in rarity if term in other) / (sum(rarity.values()) or 1) for other in others]


def overlaps(question: str, units: Sequence[Unit]) -> list[float]:
    """BM25 among these few units, with more for words that share a sentence or stand side by side as asked."""
    asked = terms(question)
    counts = [collections.Counter(terms(f"{unit.title} {unit.content}")) for unit in units]
    mean_length = max(sum(count.total() for count in counts) / len(counts), 1)
    rarity = _rarities(asked, counts)

    def overlap(unit: Unit, count: collections.Counter[str]) -> float:
        half = _SATURATION * (1 + _LENGTH_NORMALISATION * (count.total() / mean_length - 1))
        bm25 = sum(weight * count[term] * (1 + _SATURATION) / (count[term] + half) for term, weight in rarity.items())
        sentences = (terms(f"{unit.title} {unit.content[start:end]}") for start, end in sentence_spans(unit.content))
        together = max((sum(w for term, w in rarity.items() if term in words) for words in sentences), default=0)
        pairs = set(itertools.pairwise(asked)) & set(itertools.pairwise(terms(unit.content)))
        return bm25 + together + _PAIR_WEIGHT * len(pairs)

    return [*map(overlap, units, counts)]


def key_sentence(question: str, unit: Unit) -> str:
    """The sentence that shares the most with the question. Empty if none shares anything."""
    sentences = [Unit("", unit.content[start:end]) for start, end in sentence_spans(unit.content)]
    scores = overlaps(question, sentences) if sentences else []
    return sentences[scores.index(max(scores))].content if any(scores) else ""
