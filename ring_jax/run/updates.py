"""Units that a memory has learned since its experts were trained, and the memory as it stands with them.

An expert has learned to turn an address into text. So a new unit needs only addresses of its own and a key,
 and a unit is dropped by leaving those out. No expert changes, and every other unit is recited as before.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Bool, Float, Int

from ring_jax.corpus.store.catalog import Catalog
from ring_jax.data.directory import Directory
from ring_jax.data.word_table import runs
from ring_jax.model.decoder import Decoder
from ring_jax.model.index import Index
from ring_jax.platform.hosts import to_numpy


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    directory: Directory
    addresses: Float[np.ndarray, "piece embed"]

    @classmethod
    def of(cls, directory: Directory, index: Index) -> Self:
        return cls(directory, to_numpy(index.addresses[...])[: len(directory.owners)])

    def joined(self, later: Self) -> Self:
        return type(self)(self.directory.joined(later.directory), np.vstack([self.addresses, later.addresses]))

    def keeping(self, kept: Bool[np.ndarray, " unit"]) -> Self:
        return type(self)(self.directory.keeping(kept), self.addresses[kept[self.directory.owners]])

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        directory, (_, addresses) = Directory.load_with(path, "finder", "addresses")
        return cls(directory, addresses)


def in_use(fingerprints: np.ndarray, catalogs: Sequence[Catalog]) -> Bool[np.ndarray, " unit"]:
    return np.isin(fingerprints, np.concatenate([catalog.unit_fingerprints for catalog in catalogs]))


def in_use_alone(
    model: Decoder, trained: Directory, index: Index, update: Update | None, catalogs: Sequence[Catalog]
) -> tuple[Directory, Index]:
    """Of the units that the catalogs name. Only a store of format 3 has others, or an `update`."""
    whole = trained.joined(update.directory) if update else trained
    kept = np.flatnonzero(in_use(whole.fingerprints, catalogs))
    directory = opened(whole.keeping(kept), catalogs)
    if update is None and len(kept) == len(trained.lengths):
        return directory, index
    return directory, gathered(model, directory, whole, index, update, kept)


def opened(directory: Directory, catalogs: Sequence[Catalog]) -> Directory:
    openers = np.concatenate([catalog.openers for catalog in catalogs])
    return dataclasses.replace(directory, opens=np.isin(directory.fingerprints, openers))


def gathered(
    model: Decoder,
    directory: Directory,
    whole: Directory,
    index: Index,
    update: Update | None,
    units: Int[np.ndarray, " unit"],
) -> Index:
    """The addresses of `directory`, which has these `units` of `whole`: those of `index` and then of `update`."""
    current, table = directory.index(model.arch, model.execution.mesh), index.addresses[...]
    like, rows = current.addresses.get_value(), runs(whole.starts[units], np.diff(whole.starts)[units])
    more = update.addresses if update else np.zeros((0, like.shape[1]), like.dtype)
    used = len(whole.owners) - len(more)
    rows = rows + (rows >= used) * (len(table) - used)  # Past the trained table's padding.
    rows = np.pad(rows, (0, like.shape[0] - len(rows)), constant_values=len(table) + len(more))
    current.addresses.set_raw_value(jax.jit(_rows_of, out_shardings=like.sharding)(table, more, rows))
    return current


def _rows_of(table: Array, more: Array, rows: Array) -> Array:
    return jnp.concatenate([table, more]).at[rows].get(mode="fill", fill_value=0)
