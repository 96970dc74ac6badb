"""Units that a memory has learned since its experts were trained, and the memory as it stands with them.

An expert has learned to turn an address into text. So a new unit needs only addresses of its own and a row of the
finder, and a unit is dropped by leaving those out. No expert changes, and every other unit is recited as before.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Bool, Float

from ring_jax.corpus.store.catalog import Catalog
from ring_jax.data.directory import Directory
from ring_jax.model.decoder import Decoder
from ring_jax.model.index import Index


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """All that a set of experts has had, as one."""

    directory: Directory
    finder: Float[np.ndarray, "unit width"]
    addresses: Float[np.ndarray, "piece embed"]

    def joined(self, later: Self) -> Self:
        finder, addresses = np.vstack([self.finder, later.finder]), np.vstack([self.addresses, later.addresses])
        return type(self)(self.directory.joined(later.directory), finder, addresses)

    def keeping(self, kept: Bool[np.ndarray, " unit"]) -> Self:
        return type(self)(self.directory.keeping(kept), self.finder[kept], self.addresses[kept[self.directory.owners]])

    def save(self, path: epath.Path) -> None:
        self.directory.save(path, finder=self.finder, addresses=self.addresses)

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        directory, tables = Directory.load_with(path, "finder", "addresses")
        return cls(directory, *tables)


def in_use(fingerprints: np.ndarray, catalogs: Sequence[Catalog]) -> Bool[np.ndarray, " unit"]:
    return np.isin(fingerprints, np.concatenate([catalog.unit_fingerprints for catalog in catalogs]))


def brought_up_to_date(
    model: Decoder, trained: Directory, index: Index, update: Update | None, catalogs: Sequence[Catalog]
) -> tuple[Directory, Index]:
    """Of the units that the catalogs name, and no others. So a search costs what it would in a run of just those."""
    whole = trained.joined(update.directory) if update else trained
    kept = in_use(whole.fingerprints, catalogs)
    opens = np.isin(whole.fingerprints, np.concatenate([catalog.openers for catalog in catalogs]))
    directory = dataclasses.replace(whole, opens=opens).keeping(kept)
    if update is None and kept.all():
        return directory, index
    current = directory.index(model.arch, model.execution.mesh)
    for name, used, wanted in (
        ("finder", len(trained.lengths), kept),
        ("addresses", len(trained.owners), kept[whole.owners]),
    ):
        table, target = getattr(index, name)[...], getattr(current, name)
        like, rows = target.get_value(), np.flatnonzero(wanted)
        more = getattr(update, name) if update else np.zeros((0, like.shape[1]), np.float32)
        rows += (rows >= used) * (len(table) - used)  # Past the trained table's padding.
        rows = np.pad(rows, (0, like.shape[0] - len(rows)), constant_values=len(table) + len(more))
        target.set_raw_value(jax.jit(_rows_of, out_shardings=like.sharding)(table, more, rows))
    return directory, current


def _rows_of(table: Array, more: Array, rows: Array) -> Array:
    return jnp.concatenate([table, more]).at[rows].get(mode="fill", fill_value=0)
