"""Knows a forgotten document when it comes again, under any name, from fingerprints alone."""

import dataclasses
import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog, id_fingerprint

_BY_ITS_PLACE = re.compile(r"\.\w+:\d+$")
"""The id of a row that has none of its own."""
_SHORTEST_COPY = 40
"""In characters. Less text than this may well stand in two documents by chance."""


def _squeezed(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())


def _mark(text: str) -> str:
    return hashlib.blake2b(_squeezed(text).encode(), digest_size=16, person=b"content").hexdigest()


def record_of(document: str, units: Sequence[Unit], elsewhere: Collection[Unit] = ()) -> str:
    """The fingerprints of its id, of all its text, and of each passage that is not also `elsewhere`.

    Titles and spacing are left out, since a title follows its file's name.
    """
    shared = {_mark(unit.content) for unit in elsewhere}
    own = (mark for unit in units if (mark := _mark(unit.content)) not in shared)
    return " ".join([id_fingerprint(document).hex(), _mark("".join(unit.content for unit in units)), *own])


def names(record: str, document: str) -> bool:
    return record.startswith(id_fingerprint(document).hex())


def without_passages(record: str) -> str:
    """For a run that others will have. A short passage could be guessed, and a guess checked by its fingerprint."""
    return " ".join(record.split()[:2])


def copies(of: Iterable[Sequence[Unit]], among: Iterable[Unit]) -> list[Unit]:
    """Those units whose text stands in one of these documents, however it was cut or titled."""
    documents = [[_squeezed(unit.content) for unit in units] for units in of]
    text, whole = "\n".join(map("".join, documents)), {content for contents in documents for content in contents}
    squeezed = ((unit, _squeezed(unit.content)) for unit in among)
    return [unit for unit, own in squeezed if own in whole or (len(own) >= _SHORTEST_COPY and own in text)]


@dataclasses.dataclass
class Sieve:
    """Keeps forgotten text out of a corpus that is being read."""

    records: Sequence[str] = ()
    held: Catalog | None = None
    taken_back: Collection[str] = ()
    """Ids of documents that are to be learned again."""
    skipped: dict[str, None] = dataclasses.field(default_factory=dict)
    """The documents that were left out, in whole or in part."""
    lifted: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    """For each document that was taken back, the records that it matched."""

    def __post_init__(self) -> None:
        self._records = {mark: record for record in self.records for mark in record.split()}
        self._held_ids = set(self.held.ids if self.held and self.records else ())

    def passes(self, document: str, units: Sequence[Unit]) -> list[bool]:
        if not self._records:
            return [True] * len(units)
        held = [self.held is not None and self.held.source(unit) is not None for unit in units]
        marks = ["" if is_held else _mark(unit.content) for unit, is_held in zip(units, held, strict=True)]
        passing = [mark not in self._records for mark in marks]
        as_a_whole = [] if document in self._held_ids else record_of(document, units).split()[:2]
        if _BY_ITS_PLACE.search(document):  # The next row takes such an id over.
            as_a_whole = as_a_whole[1:]
        if not (matched := {self._records[mark] for mark in (*as_a_whole, *marks) if mark in self._records}):
            return passing
        if document in self.taken_back:
            self.lifted[document] = matched
            return [True] * len(units)
        self.skipped[document] = None
        is_it = as_a_whole and (not self._records.keys().isdisjoint(as_a_whole) or 2 * sum(passing) < len(units))
        return [False] * len(units) if is_it else passing

    @property
    def standing(self) -> list[str]:
        """The records that have not been taken back."""
        lifted = set[str]().union(*self.lifted.values())
        return [record for record in self.records if record not in lifted]
