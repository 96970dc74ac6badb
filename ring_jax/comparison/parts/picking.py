"""RING with its memory replaced by BM25 and the stored text. All that follows the recital is RING's own code."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Self

from ring_jax.comparison.parts.indexes import Hit, Hits, Index
from ring_jax.comparison.parts.readers import Recalling, Trace
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.data.finding import question_words
from ring_jax.search.by_address import WIDTH, least_score
from ring_jax.search.records import Answer, Glimpse, Lead, Recollection
from ring_jax.search.settings import Search


@dataclasses.dataclass(frozen=True)
class ByIndex:
    """A `Way`. The pick and the reader take a score on the finder's scale, so `index` is built `as_finder`."""

    index: Index

    def find(self, questions: Sequence[str], search: Search) -> list[list[Lead]]:
        asked, leads = [*map(question_words, questions)], []
        found, scored = (array.tolist() for array in self.index.by_terms(asked, search.width or WIDTH))
        for words, numbers, scores in zip(asked, found, scored, strict=True):
            whole = sum(map(self.index.rarity, words))
            least = least_score(scores[0], whole, search)
            kept = ((number, score) for number, score in zip(numbers, scores, strict=True) if score >= least)
            leads.append([Lead(0, unit, score, score / max(whole, 1e-9), self._opens(unit)) for unit, score in kept])
        return leads

    def _opens(self, number: int) -> bool:
        return not number or self.index.units[number - 1].source != self.index.units[number].source

    def recite(self, leads: Sequence[Lead], glimpse: Glimpse | None = None) -> list[tuple[Unit, bool] | None]:
        units = (self.index.units[lead.cue] for lead in leads if isinstance(lead.cue, int))
        return [(Unit(unit.title, unit.content), True) for unit in units]

    def weigh(
        self, questions: Sequence[str], recalled: Sequence[Sequence[Recollection]], search: Search
    ) -> list[list[float] | None]:
        raise AssertionError("Only a run with no reader has its candidates weighed.")


class Picking(Recalling):
    @classmethod
    def of(cls, ring: Recalling, index: Index, catalog: Catalog) -> Self:
        """`catalog` is of the index's units, which the run need not hold."""
        library = copy.copy(ring.memory)
        library.way, library.catalog = ByIndex(index), Catalogs({MAIN: catalog})
        return cls(library, dataclasses.replace(ring.search, single_pass=False), ring.prompted)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        read = [Hit(Unit(answer.evidence.title, answer.evidence.content))] if answer.evidence else []
        return self.prompted.trace(answer, read)
