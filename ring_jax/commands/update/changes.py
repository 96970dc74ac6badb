"""Compares a corpus's files with what a run holds of it. Their text stays in memory, so a kill leaves none behind."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from etils import epath

from ring_jax.commands.editing import replay
from ring_jax.commands.editing.revision import Revision
from ring_jax.console import say, warn
from ring_jax.corpus import readers
from ring_jax.corpus.readers.folders import Skipped
from ring_jax.corpus.records import Document, Precut, Unit
from ring_jax.corpus.store.catalog import COVERAGES, Catalog, unit_fingerprint
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.corpus.store.ingest import Cutting, Inventory, taken_in
from ring_jax.corpus.store.prepared import skipped_lines
from ring_jax.errors import require


@dataclasses.dataclass(frozen=True)
class Changes:
    """Document ids."""

    new: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()
    unchanged: int = 0
    forgotten: tuple[str, ...] = ()
    """Left out, in whole or in part, since their text was forgotten."""
    unreadable: tuple[str, ...] = ()
    """Kept as they were, since their files are there but cannot be read."""

    @classmethod
    def between(cls, old: Catalog, new: Catalog) -> Self:
        before, after = ({name: dict(own).keys() for name, own in one.layout().items()} for one in (old, new))
        added = tuple(name for name in after if name not in before)
        changed = tuple(name for name in after if before.get(name, after[name]) != after[name])
        gone = tuple(name for name in before if name not in after)
        return cls(added, changed, gone, len(after) - len(added) - len(changed))

    def __bool__(self) -> bool:
        return bool(self.new or self.changed or self.gone)


@dataclasses.dataclass(frozen=True)
class Edition:
    """A corpus as its files now are."""

    catalog: Catalog
    units: dict[bytes, Unit]
    changes: Changes
    sieve: Sieve
    unreadable: Sequence[Precut]

    @classmethod
    def read(cls, corpus: epath.PathLike, revision: Revision, name: str, taken_back: Sequence[str]) -> Self:
        settings, old, skipped = revision.settings.data, revision.catalogs[name], Skipped()
        sieve = Sieve(revision.manifest.corpora[name].get("forgotten", ()), old, taken_back)
        data, inventory, unreadable = replay.prepared(revision.store), Inventory(), list[Precut]()
        in_tokens = not data or data.report["lengths"]["unit"] == "tokens"

        def documents() -> Iterator[Document]:
            seen = set()
            for one in readers.read_documents(corpus, settings.fields, skipped=skipped):
                seen.add(one.id)
                yield one
            unreadable.extend(one for one in _from_files(skipped.unreadable, revision, old) if one.id not in seen)
            yield from unreadable

        cutting = Cutting.of(settings, revision.chat.measure if in_tokens else None, sieve)
        units = {unit_fingerprint(unit): unit for _, own in taken_in(documents(), inventory, cutting) for unit in own}
        for document in taken_back:
            require(document in sieve.lifted, f"--unforget: {corpus} has no document {document!r} that was forgotten.")
        say(
            "\n".join(
                [f"Documents: {len(inventory.ids):,}. Memory units: {len(units):,}.", *skipped_lines(vars(skipped))]
            )
        )
        if unreadable:
            warn(f"{len(unreadable):,} document(s) stay as they were, since their files cannot be read.")

        covered = dict(zip(old.ids, old.coverages, strict=True))
        coverages = np.array([covered.get(one, COVERAGES.index("probes")) for one in inventory.ids])
        catalog = inventory.catalog(coverages, old.question_fingerprints)
        changes = dataclasses.replace(
            Changes.between(old, catalog),
            forgotten=tuple(sieve.skipped),
            unreadable=tuple(one.id for one in unreadable),
        )
        return cls(catalog, units, changes, sieve, unreadable)


def _from_files(files: Sequence[str], revision: Revision, old: Catalog) -> list[Precut]:
    """The documents that came from these files. A broken link may have led to a folder of them."""
    folders = tuple(f"{file}/" for file in files)
    origins = (own[0][1].file or name for name, own in old.layout().items())
    if not (wanted := np.array([f"{origin}/".startswith(folders) for origin in origins])).any():
        return []
    catalog = old.keeping(wanted)
    return catalog.documents(replay.remaining(revision.store, [catalog], revision.memory))
