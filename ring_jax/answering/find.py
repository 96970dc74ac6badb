"""Finds units for a conversation. The model makes a query, which is scored against units' keys and exact words."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from ring_jax.answering.memory import Memories
from ring_jax.answering.records import Candidate, Query
from ring_jax.data.key_table import MOST_SCANNED, KeyTable
from ring_jax.data.queries import Role, Word, length_of, packed, words_of
from ring_jax.data.word_table import Postings, rarity
from ring_jax.decode.prefill import chunked, padded_rows
from ring_jax.model.block import Block
from ring_jax.model.decoder import Decoder
from ring_jax.model.query_encoder import KEY_SCALE, QueryEncoder, QueryTokens
from ring_jax.parallel.hosts import to_numpy
from ring_jax.settings.answering import Search

WIDTH = 4
KEY_WEIGHT, WORD_WEIGHT = 20.0, 22.0
"""In nats: for the cosine, and for the share of the query's weight in words that a unit holds."""
QUERY_LENGTHS = (32, 256)
_QUERIES_AT_ONCE = 8
_UNTRAINED = {Role.ASKED: 1.0, Role.EARLIER: 0.3, Role.OLDER: 0.1, Role.REPLY: 0.0, Role.RECALLED: 0.1}
"""A word's weight in a run with no query encoder."""
_LEAST_SHARE, _LEAST_COSINE = 0.1, 0.3
"""With neither, no unit is worth reciting to find out whether it answers."""


@functools.partial(jax.jit, static_argnames="count")
def _encode(
    model: Decoder, encoder: QueryEncoder, blocks: Block, given: QueryTokens, count: int
) -> tuple[Array, Array]:
    return encoder(model, blocks, given, count)


def query_words(memories: Memories, query: Query) -> list[Word]:
    earlier = [turn.content for turn in query.history if turn.role == "user"]
    reply = "".join(turn.content for turn in query.history[-1:] if turn.role == "assistant")
    return words_of(memories.chat, query.question, earlier, reply, query.recalled)


def term_weights(words: Sequence[Word], chances: np.ndarray | None = None) -> dict[str, float]:
    """`chances` are the model's, that the right unit has each word. What was asked always counts for something."""
    weights: dict[str, float] = {}
    for at, word in enumerate(words):
        weight = _UNTRAINED[word.role]
        if chances is not None:
            chance = float(chances[at]) if word.tokens else 0.1
            weight = chance**0.5 if word.role is Role.ASKED else chance
        weights |= {term: max(weight, weights.get(term, 0)) for term in word.terms if weight}
    return weights


def best_units(
    tables: Sequence[KeyTable],
    vectors: Sequence[Float[np.ndarray, " _"]] | None,
    weights: Mapping[str, float],
    search: Search,
    most: int = MOST_SCANNED,
) -> list[tuple[float, int, int]]:
    """Each with its score, its table and its row. A word is as rare as it is in all the tables together."""
    held = {term: [table.words.postings(term) for table in tables] for term in weights}
    total = sum(len(table.words) for table in tables)
    worth = {term: weights[term] * rarity(sum(len(units) for units, _ in held[term]), total) for term in weights}
    whole, width, found, is_related = max(sum(worth.values()), 1e-9), search.width or WIDTH, [], False
    for number, table in enumerate(tables):
        postings, vector = [held[term][number] for term in weights], vectors[number] if vectors else None
        rows = _worth_scoring(table, vector, postings, most)
        shares = (
            sum((x * _among(own, rows) for x, own in zip(worth.values(), postings, strict=True)), 0.0 * rows) / whole
        )
        cosines = 0.0 * rows if vector is None else table.keys[rows].astype(np.float32) @ vector / KEY_SCALE
        is_related |= bool(np.any((shares >= _LEAST_SHARE) | (cosines >= _LEAST_COSINE)))
        scores = KEY_WEIGHT * cosines + WORD_WEIGHT * shares
        kept = np.flatnonzero((shares > 0) | (cosines >= _LEAST_COSINE / 2) | (not search.drop_unrelated))
        found += [
            (float(scores[i]), number, int(rows[i])) for i in kept[np.argsort(-scores[kept], kind="stable")[:width]]
        ]
    found = sorted(found, key=lambda one: -one[0])[:width] if is_related or not search.threshold else []
    return [one for one in found if one[0] >= found[0][0] - search.margin]


def _worth_scoring(table: KeyTable, vector: np.ndarray | None, postings: Sequence[Postings], most: int) -> np.ndarray:
    """The units near the vector, and those that have the rarest words."""
    if len(table.words) <= most:
        return np.arange(len(table.words))
    rarest = sorted((units[:most] for units, _ in postings), key=len)
    near = np.zeros(0, int) if vector is None else table.near(vector, most)
    return np.unique(np.concatenate([near, *rarest[: np.searchsorted(np.cumsum([*map(len, rarest)]), most, "right")]]))


def _among(postings: Postings, rows: np.ndarray) -> np.ndarray:
    units, amounts = postings
    if not len(units):
        return np.zeros(len(rows))
    places = units.searchsorted(rows.astype(units.dtype)).clip(max=len(units) - 1)
    return amounts[places] * (units[places] == rows)


class ByKeys:
    """Each memory has its own search gates. The oldest one's say what each word weighs."""

    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._tables = [one.table for one in memories.memories if one.table is not None]
        # A cosine cannot be weighed against the lack of one.
        encoders = [one.encoder for one in memories.memories] if all(one.has_keys for one in self._tables) else []
        base = memories.base
        self._encoders = [(one, base.backend.for_decoding(one.blocks(base))) for one in encoders if one is not None]

    def find(self, queries: Sequence[Query], search: Search) -> list[list[Candidate]]:
        words, found = [query_words(self._memories, query) for query in queries], []
        for own, (vectors, chances) in zip(words, self.encoded(words), strict=True):
            best = best_units(self._tables, vectors, term_weights(own, chances), search)
            found.append([self._memories.candidate(number, row, score) for score, number, row in best])
        return found

    def encoded(self, queries: Sequence[Sequence[Word]]) -> list[tuple[list[np.ndarray] | None, np.ndarray | None]]:
        """Each query's vector for each memory, and its words' chances."""
        if not self._encoders:
            return [(None, None)] * len(queries)
        model, results = self._memories.base, dict[int, tuple[list[np.ndarray] | None, np.ndarray | None]]()
        for length in QUERY_LENGTHS:
            waiting = [i for i, words in enumerate(queries) if i not in results and length_of(words) <= length]
            at_once = _QUERIES_AT_ONCE if len(waiting) >= _QUERIES_AT_ONCE and not model.execution.steady else 1
            rows = padded_rows(at_once, model.execution.mesh)
            for some in chunked(waiting, rows):
                given, ends = packed(
                    self._memories.chat, [queries[i] for i in some], rows, length, model.execution.mesh
                )
                each = [[*map(to_numpy, _encode(model, *one, given, rows))] for one in self._encoders]
                for at, i in enumerate(some):
                    results[i] = [vectors[at] for vectors, _ in each], scipy.special.expit(each[0][1].ravel()[ends[at]])
        return [results[i] for i in range(len(queries))]
