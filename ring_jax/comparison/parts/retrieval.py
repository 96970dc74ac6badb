"""From questions to the passages that a reader gets."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ring_jax.comparison.parts.indexes import Hit, Hits, Index, passage_text
from ring_jax.comparison.settings import Retrieval
from ring_jax.corpus.records import Question, Unit
from ring_jax.corpus.text.words import terms
from ring_jax.errors import require
from ring_jax.evaluation.matching import has_answer, substring_overlap
from ring_jax.training.embedder import Encoder

HYDE = "Write a short passage that answers this question. {}"
REWRITE = "Reword this question as a search query. Do not answer it. {}"
_GOLD_CANDIDATES = 32
_FUSED, _RANK_OFFSET = 100, 60
"""How much of each ranking is fused, and the constant of Cormack et al. (2009)."""


@dataclasses.dataclass(frozen=True, eq=False)
class Retriever:
    index: Index
    k: int
    settings: Retrieval
    encoder: Encoder | None = None
    """Of queries. It may have trained since the index was built."""
    reranker: Encoder | None = None
    write: Callable[[Sequence[str]], list[str]] | None = None
    """Gives the text to search for in place of each question."""
    bm25: Index | None = None
    """Of the same passages. Its ranking is fused with the encoder's."""

    def __post_init__(self) -> None:
        own, its = self.encoder and self.encoder.name, self.index.encoder
        require(
            own == its, f"{self.index.folder} was built with {its or 'BM25'}, and is searched with {own or 'BM25'}."
        )
        require(
            not self.bm25 or self.bm25.units.checksum == self.index.units.checksum,
            "A hybrid search needs both its indexes to hold the same passages. Call `rivals` with the new corpus.",
        )

    def __call__(self, questions: Sequence[str]) -> list[Hits]:
        queries, k = questions, max(self.settings.candidates, self.k) if self.reranker else self.k
        if self.write:
            queries = [text or question for text, question in zip(self.write(questions), questions, strict=True)]
        if self.encoder:
            vectors = self.encoder.embed([self.settings.query_prefix + query for query in queries])
            found = self._by_vectors(queries, vectors, k)
        else:
            found = self.index.by_words(queries, k)
        if self.reranker:
            pairs = [(one, passage_text(hit.unit)) for one, hits in zip(questions, found, strict=True) for hit in hits]
            scores = iter(self.reranker.relevance(pairs).tolist())
            found = [[Hit(hit.unit, next(scores)) for hit in hits] for hits in found]
        return [*map(self._kept, found)]

    def _by_vectors(self, queries: Sequence[str], vectors: np.ndarray, k: int) -> list[Hits]:
        if not self.bm25:
            return self.index.hits(*self.index.by_vectors(vectors, k)[:2])
        depth = max(k, _FUSED)
        dense, by_words = self.index.by_vectors(vectors, depth)[0], self.bm25.by_terms([*map(terms, queries)], depth)
        # BM25 puts the passages that share no word with the query in no real order.
        rankings = zip(dense, (found[scores > 0] for found, scores in zip(*by_words, strict=True)), strict=True)
        return [[Hit(self.index.units[number], score) for number, score in _fused(both, k)] for both in rankings]

    def _kept(self, hits: Hits) -> Hits:
        floor, best = self.settings.floor, sorted(hits, key=lambda hit: -hit.score)[: self.k]
        kept = [hit for hit in best if floor is None or hit.score >= floor]
        return kept if self.settings.order == "best_first" else kept[::-1]

    @property
    def stored_bytes(self) -> int:
        return sum(part.stored_bytes for part in (self.index, self.encoder, self.reranker, self.bm25) if part)

    @property
    def seconds(self) -> float:
        """That its indexes took to build."""
        return sum(index.seconds for index in (self.index, self.bm25) if index)


def _fused(rankings: Sequence[np.ndarray], k: int) -> list[tuple[int, float]]:
    """The best `k` by reciprocal rank fusion, with their scores. The first ranking settles a tie."""
    scores: dict[int, float] = collections.defaultdict(float)
    for ranking in rankings:
        for rank, number in enumerate(ranking.tolist(), 1):
            scores[number] += 1 / (_RANK_OFFSET + rank)
    return sorted(scores.items(), key=lambda item: -item[1])[:k]


def gold_units(bm25: Index, questions: Sequence[Question]) -> list[Unit]:
    """The unit that best fits each question's document, reference and answer."""

    def best(question: Question, hits: Hits) -> Unit:
        def fit(unit: Unit) -> tuple[bool, bool, bool, int]:
            reference = question.reference or ""
            shared = round(substring_overlap(unit.content, reference) * max(len(unit.content), len(reference)))
            named, quoted = unit.source == question.document, 0 < len(reference) == shared
            return named, quoted, has_answer(passage_text(unit), question.answers), shared

        return max((hit.unit for hit in hits), key=fit)

    queries = [" ".join([one.question, *one.answers, one.reference or ""]) for one in questions]
    return [*map(best, questions, bm25.by_words(queries, _GOLD_CANDIDATES))]
