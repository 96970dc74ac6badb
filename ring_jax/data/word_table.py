"""Which units have which words. A word is kept as a hash, in no order, so no text can be read from the table."""

import collections
import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

import numpy as np
from jaxtyping import Float, Int, UInt8, UInt32

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms

_TITLE_WEIGHT, _SATURATION, _LENGTH_WEIGHT, _USUAL_WORDS = 2, 0.7, 0.1, 50

Postings = tuple[Int[np.ndarray, " holder"], Float[np.ndarray, " holder"]]
"""The units that have a word, in order, and how much of it each has, from 0 to 1."""


class Words(Protocol):
    def __len__(self) -> int: ...

    def postings(self, term: str) -> Postings: ...


def unit_words(unit: Unit) -> list[str]:
    return terms(unit.content) + _TITLE_WEIGHT * terms(unit.title)


def bm25_constants(mean_words: float) -> tuple[float, float]:
    """The k1 and b with which BM25 weighs `unit_words` as a `WordTable` does, in a corpus of this mean length."""
    by_length = _LENGTH_WEIGHT * mean_words / _USUAL_WORDS
    return _SATURATION * (1 - _LENGTH_WEIGHT + by_length), by_length / (1 - _LENGTH_WEIGHT + by_length)


def rarity(holders: int, units: int) -> float:
    return math.log((units + 1) / (holders + 0.5))


@functools.lru_cache(maxsize=2**18)
def _hash(term: str) -> int:
    return int.from_bytes(hashlib.blake2s(term.encode(), digest_size=4).digest(), "little")


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges with these starts and lengths, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WordTable:
    counts: Int[np.ndarray, " unit"]
    hashes: UInt32[np.ndarray, " entry"]
    weights: UInt8[np.ndarray, " entry"]
    """BM25's saturated counts. No other unit affects them."""

    @classmethod
    def of(cls, units: Iterable[Unit]) -> Self:
        hashes, weights = [np.zeros(0, np.uint32)], [np.zeros(0, np.uint8)]
        for unit in units:
            own = collections.Counter(map(_hash, unit_words(unit)))
            half = _SATURATION * (1 + _LENGTH_WEIGHT * (min(own.total() / _USUAL_WORDS, 4) - 1))
            hashes.append(np.array(sorted(own), np.uint32))
            weights.append(np.array([round(255 * n / (n + half)) for _, n in sorted(own.items())], np.uint8))
        return cls(np.array([*map(len, hashes[1:])], np.int32), np.concatenate(hashes), np.concatenate(weights))

    def __len__(self) -> int:
        return len(self.counts)

    @functools.cached_property
    def _by_word(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        order = np.argsort(self.hashes, kind="stable")
        return (
            self.hashes[order],
            np.repeat(np.arange(len(self), dtype=np.int32), self.counts)[order],
            self.weights[order],
        )

    def postings(self, term: str) -> Postings:
        (hashes, units, weights), wanted = self._by_word, np.uint32(_hash(term))
        own = slice(hashes.searchsorted(wanted, "left"), hashes.searchsorted(wanted, "right"))
        return units[own], weights[own] / np.float32(255)

    def keeping(self, units: Sequence[int] | np.ndarray) -> Self:
        entries = runs((np.cumsum(self.counts) - self.counts)[units], self.counts[units])
        return type(self)(self.counts[units], self.hashes[entries], self.weights[entries])

    def joined(self, later: Self) -> Self:
        names = (field.name for field in dataclasses.fields(self))
        return type(self)(*(np.concatenate([getattr(self, name), getattr(later, name)]) for name in names))
