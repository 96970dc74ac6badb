"""What the finder reads: words as codes, the closed-form start of a unit's row, and batches of questions."""

import collections
import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms
from ring_jax.model.index import FINDER_WIDTH, Codes, features

MOST_WORDS = 128
"""Of a question's different words, the finder reads this many."""
WORDS = 16
"""And in training, this many."""
_TITLE_WEIGHT, _SATURATION, _LENGTH_WEIGHT, _USUAL_WORDS = 2, 0.7, 0.1, 50
_RIDGE = 1e-3
# These open a request and say nothing of its subject. Documents seldom have them, so they would count as rare words.
_ORDER = re.compile(
    r"^\W*(?:(?:please|(?:can|could|would) you|(?:tell|show|give|remind) (?:me|us)|explain|describe|find out|look up"
    r"|i(?: need| want| would like|['’]d like) to know|do you know|i wonder)\b\W*)+",
    re.I,
)


@functools.lru_cache(maxsize=2**16)
def _code(word: str) -> bytes:
    return hashlib.shake_128(word.encode()).digest(FINDER_WIDTH // 8)


def word_codes(words: Sequence[str]) -> Codes:
    """A code is computed from a word's letters, so no list of words is kept, and one that is new has a code too."""
    return np.frombuffer(b"".join(map(_code, words)), np.uint8).reshape(len(words), FINDER_WIDTH // 8)


def question_words(question: str) -> list[str]:
    return [*dict.fromkeys(terms(_ORDER.sub("", question)) or terms(question))][:MOST_WORDS]


def question_codes(questions: Sequence[str], rows: int, words: int) -> Codes:
    """Padded or cut to this shape."""
    codes = np.zeros((rows, words, FINDER_WIDTH // 8), np.uint8)
    for row, question in zip(codes, questions, strict=False):
        own = word_codes(question_words(question)[:words])
        row[: len(own)] = own
    return codes


def unit_words(unit: Unit) -> list[str]:
    return terms(unit.content) + _TITLE_WEIGHT * terms(unit.title)


def bm25_constants(mean_words: float) -> tuple[float, float]:
    """The k1 and b with which BM25 weighs `unit_words` as `starting_row` does, in a corpus of this mean length."""
    by_length = _LENGTH_WEIGHT * mean_words / _USUAL_WORDS
    return _SATURATION * (1 - _LENGTH_WEIGHT + by_length), by_length / (1 - _LENGTH_WEIGHT + by_length)


def starting_row(unit: Unit) -> Float[np.ndarray, " width"]:
    """The shortest row that gives each of the unit's words its saturated count. No other unit affects it."""
    counted = collections.Counter(unit_words(unit))
    counts, words = np.array([*counted.values()], np.float32), features(word_codes([*counted]))
    wanted = counts / (counts + _SATURATION * (1 + _LENGTH_WEIGHT * (min(counts.sum() / _USUAL_WORDS, 4) - 1)))
    return np.linalg.solve(words @ words.T + _RIDGE * np.eye(len(words), dtype=np.float32), wanted) @ words


class Queries(struct.PyTreeNode):
    """Questions, each with the unit that answers it."""

    codes: Codes
    units: Int[Array, "*microbatch question"]
    weights: Float[Array, "*microbatch question"]

    def normalised(self) -> Self:
        return self.replace(weights=self.weights / self.weights.sum().clip(1e-9))

    @property
    def size(self) -> Array:
        return self.codes.any(-1).sum()
