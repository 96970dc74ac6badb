"""One pass over a corpus, which stores its documents and units and keeps only their numbers in memory."""

import array
import collections
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from etils import epath

from ring_jax.corpus.records import Document, Location, Precut, Unit
from ring_jax.corpus.store.catalog import MEMBER, Catalog, fingerprint_array, title_key, unit_fingerprint
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.corpus.store.shards import RecordWriter
from ring_jax.corpus.text.blocks import sections
from ring_jax.corpus.text.cutting import Cut, Cutter
from ring_jax.corpus.text.plain import has_structure, plain_blocks
from ring_jax.corpus.text.scraps import without_scraps
from ring_jax.corpus.text.units import Measure, count_characters, measure_all, split_documents
from ring_jax.errors import require
from ring_jax.settings.data import MAX_UNIT_CHARACTERS, MAX_UNIT_TOKENS, DataSettings

_BATCH_CHARACTERS = 1 << 20


@dataclasses.dataclass
class Inventory:
    """Which units each document holds. A unit that several hold is stored once and belongs to the first."""

    ids: dict[str, int] = dataclasses.field(default_factory=dict)
    titles: list[str] = dataclasses.field(default_factory=list)
    origins: list[tuple[str | None, str | None]] = dataclasses.field(default_factory=list)
    empty_documents: int = 0
    duplicate_documents: int = 0
    """Those that brought no new unit."""
    shortened_titles: int = 0
    total_document_length: int = 0
    total_unit_length: int = 0
    longest_unit: int = 0

    def __post_init__(self) -> None:
        self._by_title: dict[str, list[int]] = collections.defaultdict(list)
        self._by_fingerprint: dict[bytes, int] = {}
        self._owners = array.array("i")
        self._members = array.array("i")  # Document d holds the units _members[_offsets[d] : _offsets[d + 1]].
        self._offsets = array.array("q", [0])
        self._places = array.array("i")  # Three numbers for each member.

    @property
    def document_of(self) -> np.ndarray:
        return np.array(self._owners, np.int32)

    @property
    def unit_fingerprints(self) -> np.ndarray:
        return fingerprint_array(self._by_fingerprint)

    @property
    def members(self) -> np.ndarray:
        documents = np.repeat(np.arange(len(self.ids)), np.diff(self._offsets))
        columns = np.column_stack([documents, self._members, np.reshape(self._places, (-1, 3))])
        return columns.astype("<i4").view(MEMBER).ravel()

    @property
    def duplicate_units(self) -> int:
        return len(self._members) - len(self._owners)

    def holds(self, fingerprint: bytes) -> bool:
        return fingerprint in self._by_fingerprint

    def add_document(self, document: Document) -> None:
        self._by_title[title_key(document.title)].append(len(self.ids))
        self.ids[document.id] = len(self.ids)
        self.titles.append(document.title)
        self.origins.append((None, None))
        self._offsets.append(len(self._members))

    def add_unit(self, fingerprint: bytes, length: int, location: Location) -> bool:
        """Adds a unit to the last document, and says whether it is new to the corpus."""
        index = self._by_fingerprint.setdefault(fingerprint, len(self._owners))
        self._members.append(index)
        self._offsets[-1] += 1
        self._places.extend((*(location.lines or (0, 0)), location.page or 0))
        self.origins[-1] = location.file, location.url
        if index < len(self._owners):
            return False
        self._owners.append(len(self.ids) - 1)
        self.total_unit_length += length
        self.longest_unit = max(self.longest_unit, length)
        return True

    def units_of(self, name: str) -> list[int] | None:
        """The units of the document with this id, or else of all those with this title."""
        documents = [self.ids[name]] if name in self.ids else self._by_title.get(title_key(name))
        if documents is None:
            return None
        return [unit for each in documents for unit in self._members[self._offsets[each] : self._offsets[each + 1]]]

    def catalog(self, coverages: np.ndarray, question_fingerprints: np.ndarray) -> Catalog:
        return Catalog.build(
            ids=list(self.ids),
            titles=self.titles,
            origins=self.origins,
            coverages=coverages,
            unit_fingerprints=self.unit_fingerprints,
            members=self.members,
            question_fingerprints=question_fingerprints,
        )

    def highest_by_document(self, by_unit: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(by_unit[np.array(self._members)], np.array(self._offsets[:-1]))


@dataclasses.dataclass(frozen=True)
class Cutting:
    """How documents become units."""

    sentences_per_unit: int
    max_length: int
    measure: Measure
    sieve: Sieve

    @classmethod
    def of(cls, settings: DataSettings, measure: Measure | None, sieve: Sieve) -> Self:
        max_length = settings.max_unit_length or (MAX_UNIT_TOKENS if measure else MAX_UNIT_CHARACTERS)
        return cls(settings.sentences_per_unit, max_length, measure or count_characters, sieve)


def ingest(documents: Iterable[Document], folder: epath.Path, cutting: Cutting) -> Inventory:
    """Writes `units.jsonl`, `shards/units` and `shards/documents` in `folder`."""
    inventory = Inventory()
    with (
        RecordWriter(folder / "shards" / "documents") as document_writer,
        RecordWriter(folder / "shards" / "units") as unit_writer,
        (folder / "units.jsonl").open("wb") as listing,
    ):
        for document, units in taken_in(documents, inventory, cutting):
            document_writer.write(document)
            for unit in units:
                unit_writer.write(unit)
                listing.write(json.dumps(vars(unit), ensure_ascii=False).encode() + b"\n")
    return inventory


def taken_in(
    documents: Iterable[Document], inventory: Inventory, cutting: Cutting
) -> Iterator[tuple[Document, list[Unit]]]:
    """Enters each document in the inventory, and yields it with those of its units that are new to the corpus."""
    for batch in _batches(documents):
        kept = [document for document in batch if document.text.strip()]
        inventory.empty_documents += len(batch) - len(kept)
        if not kept:
            continue
        inventory.total_document_length += measure_all([document.text for document in kept], cutting.measure)
        for document, (cuts, titles) in zip(kept, _cut(kept, cutting), strict=True):
            inventory.empty_documents += not cuts
            passing = cutting.sieve.passes(document.id, [one.unit for one in cuts])
            if not (cuts := [*itertools.compress(cuts, passing)]):
                continue
            if not all(passing):
                document = dataclasses.replace(document, text="\n\n".join(one.unit.content for one in cuts))
            fingerprints = [unit_fingerprint(one.unit) for one in cuts]
            is_copy = all(map(inventory.holds, fingerprints))
            inventory.duplicate_documents += is_copy
            if document.id in inventory.ids:
                require(is_copy, f"Two documents have the id {document.id!r}. Give each its own.")
                continue
            inventory.shortened_titles += not {one.unit.title for one in cuts} <= titles
            inventory.add_document(document)
            marked = zip(cuts, fingerprints, strict=True)
            yield (
                document,
                [cut.unit for cut, mark in marked if inventory.add_unit(mark, int(cut.length), cut.location)],
            )
    require(
        inventory.ids,
        "Every document of the corpus has been forgotten. `ring update --unforget ID` takes one back."
        if cutting.sieve.skipped
        else "The corpus is empty: it holds no document with any text.",
    )


def _cut(documents: Sequence[Document], cutting: Cutting) -> Iterator[tuple[list[Cut], set[str]]]:
    """Each document's units, and the titles that they would have if none were shortened."""
    sentences, max_length, measure = cutting.sentences_per_unit, cutting.max_length, cutting.measure

    in_prose = [not (isinstance(one, Precut) or one.blocks is not None or has_structure(one.text)) for one in documents]
    prose = [*itertools.compress(documents, in_prose)]
    split = iter(split_documents(prose, sentences_per_unit=sentences, max_length=max_length, measure=measure))
    for document, is_prose in zip(documents, in_prose, strict=True):
        if isinstance(document, Precut):
            whole, locations = zip(*document.units, strict=True)
            lengths = measure([unit.text for unit in whole])
            yield [*map(Cut, whole, lengths, locations)], {unit.title for unit in whole}
        elif is_prose:
            yield [Cut(*found, document.location) for found in next(split)], {document.title}
        else:
            titled = [*sections(document.title, document.blocks or plain_blocks(document.text))]
            cuts = (Cutter(document, title, max_length, measure).cut(blocks, sentences) for title, blocks in titled)
            yield (
                without_scraps([*itertools.chain.from_iterable(cuts)], max_length, measure),
                {title for title, _ in titled},
            )


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Batches of about equal text, so that memory does not depend on how long documents are."""
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
