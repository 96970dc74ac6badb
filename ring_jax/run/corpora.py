"""Which corpora a run holds, and where their experts are.

The experts of an added corpus are trained as a run of their own, in `added/KEY`. They count only once `run.json`
names them, and cease to once it does not, so one atomic write adds or forgets a corpus.
"""

import dataclasses
import io
import os
from collections.abc import Collection, Iterator

import numpy as np
from etils import epath

from ring_jax.console import warn
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.data.shape import UnitShape
from ring_jax.errors import RingError, require
from ring_jax.platform.storage import LiteralPath
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest

_OF_THE_FIRST_EXPERTS = ("checkpoints", "damaged", "data", "logs")


@dataclasses.dataclass(frozen=True)
class Store:
    """Knowledge Experts that were trained together."""

    key: str
    folder: RunFolder
    names: tuple[str, ...]
    """The corpora in them."""

    def has_finished(self, stages: Collection[str]) -> bool:
        return set(stages) <= set(self.folder.finished_stages())

    @property
    def _rows_file(self) -> epath.Path:
        return self.folder.root / "router_rows.npy"

    @property
    def shared_rows(self) -> np.ndarray | None:
        """Router rows that tell these experts from earlier ones, less the Basic Expert's row."""
        if not self._rows_file.exists():
            return None
        try:
            return np.load(io.BytesIO(self._rows_file.read_bytes()), allow_pickle=False)
        except (ValueError, EOFError):
            raise RingError(f"{self._rows_file} is damaged. Restore it from a copy.") from None

    def save_rows(self, rows: np.ndarray | None) -> None:
        self._rows_file.unlink(missing_ok=True)
        if rows is not None:
            np.save(buffer := io.BytesIO(), rows)
            self._rows_file.write_bytes(buffer.getvalue())


def store_at(run: RunFolder, key: str, names: Collection[str] = ()) -> Store:
    return Store(key, run if key == MAIN else RunFolder(run.root / "added" / key), tuple(names))


def stores(run: RunFolder, manifest: Manifest) -> list[Store]:
    """In the order in which they were trained, which is the order of their experts."""
    keys = {name: corpus["experts"] for name, corpus in manifest.corpora.items()}
    in_order = sorted(set(keys.values()), key=lambda key: 0 if key == MAIN else int(key))
    return [store_at(run, key, [name for name in keys if keys[name] == key]) for key in in_order]


def catalog_file(run: RunFolder, key: str) -> epath.Path:
    return run.root / "corpora" / key / "catalog.npz"


def catalogs(run: RunFolder, manifest: Manifest) -> Catalogs:
    return Catalogs({name: Catalog.load(catalog_file(run, one["catalog"])) for name, one in manifest.corpora.items()})


def shape_of(manifest: Manifest, names: Collection[str]) -> UnitShape:
    return UnitShape.covering([UnitShape(**manifest.corpora[name]["shape"]) for name in names])


def require_known(run: RunFolder, manifest: Manifest, name: str) -> None:
    require(name in manifest.corpora, f"{run.root} has no corpus {name!r}. It has: {', '.join(manifest.corpora)}.")


def require_removable(run: RunFolder, manifest: Manifest, names: Collection[str]) -> None:
    """An expert cannot lose one of its corpora and keep another."""
    for name in names:
        require_known(run, manifest, name)
    for store in stores(run, manifest):
        require(
            set(store.names) <= set(names) or set(store.names).isdisjoint(names),
            f"The corpora {', '.join(store.names)} share an expert, so none of them can be taken out alone. "
            f"Remove them together, with: ring forget RUN {' '.join(store.names)}",
        )


def commit(run: RunFolder, manifest: Manifest) -> None:
    if all(corpus["experts"] != MAIN for corpus in manifest.corpora.values()):
        manifest = dataclasses.replace(manifest, inputs={}, data=None)
    manifest.write(run.manifest_file)
    sweep(run)


def sweep(run: RunFolder) -> None:
    """Deletes what the manifest no longer names."""
    for folder in [*_unused(run, run.manifest)]:
        try:
            if os.path.islink(folder):
                warn(f"{folder} was a link. What it led to, {folder.resolve()}, is no longer used: delete it yourself.")
                os.unlink(folder)
            else:
                folder.rmtree()
        except OSError as error:
            raise RingError(f"{folder} is no longer part of the run, but cannot be deleted ({error}).") from None


def _unused(run: RunFolder, manifest: Manifest) -> Iterator[epath.Path]:
    pending = [str(manifest.additions)] if manifest.pending else []
    for parent, field in (("added", "experts"), ("corpora", "catalog")):
        used = {*pending, *(corpus[field] for corpus in manifest.corpora.values())}
        for folder in LiteralPath(run.root / parent).glob("*"):
            if (folder.name.isdigit() or folder.name == MAIN) and folder.name not in used:
                yield folder
    if not run.holds_first_experts:
        yield from (run.root / name for name in _OF_THE_FIRST_EXPERTS if (run.root / name).exists())
