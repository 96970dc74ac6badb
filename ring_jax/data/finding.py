"""What the finder reads: words as codes, the closed-form start of a unit's row, and batches of questions."""

import collections
import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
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
_RIDGE, _MOST_ITERATIONS = 1e-3, 200
_UNITS_AT_ONCE, _FEWEST_WORDS = 16, 128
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
    """The k1 and b with which BM25 weighs `unit_words` as `starting_rows` does, in a corpus of this mean length."""
    by_length = _LENGTH_WEIGHT * mean_words / _USUAL_WORDS
    return _SATURATION * (1 - _LENGTH_WEIGHT + by_length), by_length / (1 - _LENGTH_WEIGHT + by_length)


def starting_rows(units: Sequence[Unit]) -> Float[np.ndarray, "unit width"]:
    """For each unit, the shortest row that gives each of its words its saturated count. No other unit affects it."""
    rows, device = np.zeros((len(units), FINDER_WIDTH), np.float32), jax.local_devices()[0]
    for first in range(0, len(units), _UNITS_AT_ONCE):
        counted = [collections.Counter(unit_words(unit)) for unit in units[first : first + _UNITS_AT_ONCE]]
        words = max(_FEWEST_WORDS, 1 << (max(map(len, counted)) - 1).bit_length())
        codes = np.zeros((_UNITS_AT_ONCE, words, FINDER_WIDTH // 8), np.uint8)
        counts = np.zeros((_UNITS_AT_ONCE, words), np.float32)
        for i, own in enumerate(counted):
            codes[i, : len(own)], counts[i, : len(own)] = word_codes([*own]), [*own.values()]
        rows[first : first + len(counted)] = np.asarray(_fit(*jax.device_put((codes, counts), device)))[: len(counted)]
    return rows


@jax.jit
@jax.vmap
@jax.default_matmul_precision("highest")
def _fit(codes: Array, counts: Float[Array, " word"]) -> Float[Array, " width"]:
    """Codes are nearly orthogonal, so conjugate gradients need few steps, and no threaded LAPACK."""
    words = features(codes) * (counts > 0)[:, None]
    half = _SATURATION * (1 + _LENGTH_WEIGHT * (jnp.minimum(counts.sum() / _USUAL_WORDS, 4) - 1))
    gram = words @ words.T + _RIDGE * jnp.eye(len(words))
    return jax.scipy.sparse.linalg.cg(gram, counts / (counts + half), tol=1e-6, maxiter=_MOST_ITERATIONS)[0] @ words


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
