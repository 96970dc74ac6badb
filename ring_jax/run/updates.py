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
from jaxtyping import Array, Bool, Float, Int

from ring_jax.corpus.store.catalog import Catalog
from ring_jax.data.directory import Directory
from ring_jax.data.word_table import runs
from ring_jax.model.address_table import AddressTable
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.hosts import to_numpy


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    directory: Directory
    addresses: Float[np.ndarray, "piece embed"]

    @classmethod
    def of(cls, directory: Directory, index: AddressTable) -> Self:
        return cls(directory, to_numpy(index.addresses[...])[: len(directory.owners)])

    def joined(self, later: Self) -> Self:
        return type(self)(self.directory.joined(later.directory), np.vstack([self.addresses, later.addresses]))

    def keeping(self, kept: Bool[np.ndarray, " unit"]) -> Self:
        return type(self)(self.directory.keeping(kept), self.addresses[kept[self.directory.owners]])


def in_use(fingerprints: np.ndarray, catalogs: Sequence[Catalog]) -> Bool[np.ndarray, " unit"]:
    return np.isin(fingerprints, np.concatenate([catalog.unit_fingerprints for catalog in catalogs]))


def opened(directory: Directory, catalogs: Sequence[Catalog]) -> Directory:
    openers = np.concatenate([catalog.openers for catalog in catalogs])
    return dataclasses.replace(directory, opens=np.isin(directory.fingerprints, openers))


def gathered(
    model: Decoder,
    directory: Directory,
    whole: Directory,
    index: AddressTable,
    update: Update | None,
    units: Int[np.ndarray, " unit"],
) -> AddressTable:
    """The addresses of `directory`, which has these `units` of `whole`: those of `index` and then of `update`."""
    current, table = directory.address_table(model.arch, model.execution.mesh), index.addresses[...]
    like, rows = current.addresses.get_value(), runs(whole.starts[units], np.diff(whole.starts)[units])
    more = update.addresses if update else np.zeros((0, like.shape[1]), like.dtype)
    used = len(whole.owners) - len(more)
    rows = rows + (rows >= used) * (len(table) - used)  # Past the trained table's padding.
    rows = np.pad(rows, (0, like.shape[0] - len(rows)), constant_values=len(table) + len(more))
    current.addresses.set_raw_value(jax.jit(_rows_of, out_shardings=like.sharding)(table, more, rows))
    return current


def _rows_of(table: Array, more: Array, rows: Array) -> Array:
    return jnp.concatenate([table, more]).at[rows].get(mode="fill", fill_value=0)
