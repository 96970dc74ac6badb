"""The catalogs of a run's corpora, read as one."""

import dataclasses
from collections.abc import Mapping

from ring_jax.corpus.records import Location, Unit
from ring_jax.corpus.store.catalog import Catalog

MAIN = "main"
"""The name of the corpus that `ring train` writes."""


def source_of(corpus: str, document: str) -> str:
    """How an answer names a document."""
    return document if corpus == MAIN else f"{corpus}:{document}"


@dataclasses.dataclass(frozen=True)
class Catalogs:
    by_name: Mapping[str, Catalog]
    """The oldest first."""
    withholds: bool = False
    """Whether the weights hold text that has been taken out, so that what is not verified must not be shown."""

    def find(self, unit: Unit) -> tuple[str | None, int]:
        """The unit's source in the newest corpus that holds it, and that corpus's place in time, from 0."""
        for edition, (name, catalog) in reversed([*enumerate(self.by_name.items())]):
            if (document := catalog.source(unit)) is not None:
                return source_of(name, document), edition
        return None, 0

    def source(self, unit: Unit) -> str | None:
        return self.find(unit)[0]

    def location(self, unit: Unit) -> Location | None:
        return [*self.by_name.values()][self.find(unit)[1]].location(unit)

    def coverage(self, document: str | None) -> str | None:
        return next(filter(None, (catalog.coverage(document) for catalog in [*self.by_name.values()][::-1])), None)

    def trained_on(self, question: str) -> bool:
        return any(catalog.trained_on(question) for catalog in self.by_name.values())
