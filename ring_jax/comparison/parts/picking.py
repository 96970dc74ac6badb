"""RING with its memory replaced by BM25 and the stored text. All that follows the recital is RING's own code."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Self

from ring_jax.answering.find import best_units, query_words, term_weights
from ring_jax.answering.memory import Memories
from ring_jax.answering.records import Answer, Candidate, Glimpse, Query
from ring_jax.comparison.parts.indexes import Hit, Hits, Index
from ring_jax.comparison.parts.readers import Recalling, Trace
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.data.key_table import KeyTable
from ring_jax.settings.answering import Search


@dataclasses.dataclass(frozen=True)
class ByIndex:
    """A `Finder`. The pick takes a score on the finder's scale, so `index` is built `as_finder`."""

    index: Index
    memories: Memories

    def find(self, queries: Sequence[Query], search: Search) -> list[list[Candidate]]:
        """A second hop's query has the words of the passage that was recalled, at a lower weight."""
        table, weights = KeyTable.of(self.index), [term_weights(query_words(self.memories, one)) for one in queries]
        return [
            [Candidate(0, row, score) for score, _, row in best_units([table], None, own, search)] for own in weights
        ]

    def neighbours(self, candidate: Candidate, steps: Sequence[int] = (-1, 1)) -> list[Candidate]:
        assert isinstance(candidate.cue, int)
        units, rows = self.index.units, [candidate.cue + step for step in steps]
        return [Candidate(0, row) for row in rows if 0 <= row < len(units) and units[row].source == candidate.source]

    def recite(self, candidates: Sequence[Candidate], glimpse: Glimpse | None = None) -> list[Unit]:
        units = (self.index.units[one.cue] for one in candidates if isinstance(one.cue, int))
        return [Unit(unit.title, unit.content) for unit in units]


class Picking(Recalling):
    @classmethod
    def of(cls, ring: Recalling, index: Index, catalog: Catalog) -> Self:
        """`catalog` is of the index's units, which the run need not hold."""
        library = copy.copy(ring.library)
        library.finder, library.catalog = ByIndex(index, library), Catalogs({MAIN: catalog})
        return cls(library, ring.search, ring.prompted, ring.recipe)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        read = [Hit(Unit(answer.evidence.title, answer.evidence.content))] if answer.evidence else []
        return self.prompted.trace(answer, read)
