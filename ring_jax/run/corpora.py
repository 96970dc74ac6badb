"""Which corpora a run holds, and where their experts are.

The experts of an added corpus are trained as a run of their own, in `added/KEY`. They count only once `run.json`
names them, and cease to once it does not, so one atomic write adds or forgets a corpus.
A revision writes its experts, tables and data to a new such folder, and its catalog to `corpora/KEY`.
"""

import contextlib
import dataclasses
import functools
import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from ring_jax.console import warn
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.errors import RingError, require
from ring_jax.files.storage import LiteralPath
from ring_jax.run import migrate, primer, sums
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import KEY, Manifest
from ring_jax.run.updates import Update

_NOT_FOR_ANSWERS = ("damaged", "data", "logs")
_OF_THE_FIRST_EXPERTS = ("checkpoints", *_NOT_FOR_ANSWERS)
_PARENTS = {"added": "experts", "corpora": "catalog", "updates": "update"}


@dataclasses.dataclass(frozen=True)
class Store:
    """Knowledge Experts that were trained together."""

    key: str
    folder: RunFolder
    names: tuple[str, ...]
    """The corpora in them."""
    update_file: epath.Path | None = None
    """See `migrate.load_update`."""

    def has_finished(self, stages: Collection[str]) -> bool:
        return set(stages) <= set(self.folder.finished_stages())

    @property
    def rows_file(self) -> epath.Path:
        return self.folder.root / "router_rows.npy"

    @functools.cached_property
    def directory(self) -> Directory | None:
        """Of the units that these experts were trained on, if they have addresses."""
        is_gated = self.folder.manifest.settings["experts"]["gated"]
        return None if is_gated else Directory.load(self.folder.directory_file)

    @functools.cached_property
    def update(self) -> Update | None:
        return migrate.load_update(self.update_file) if self.update_file else None

    def is_untaught(self, entry: Mapping[str, Any]) -> bool:
        """Whether it is from before there were keys, and its search and adapter have not been trained since."""
        return self.directory is not None and (bool(entry.get("untaught")) or not self.folder.keys_file.exists())

    def shared_rows(self, shape: tuple[int, ...]) -> np.ndarray:
        """Router rows that tell these experts from earlier ones, less the Basic Expert's row."""
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
            rows = np.load(io.BytesIO(self.rows_file.read_bytes()), allow_pickle=False)
            if getattr(rows, "shape", None) == shape and rows.dtype.kind == "f" and np.isfinite(rows).all():
                return rows
        raise RingError(f"{self.rows_file} is missing or damaged. Restore it from a copy.")

    def save_rows(self, rows: np.ndarray | None) -> None:
        self.rows_file.unlink(missing_ok=True)
        if rows is not None:
            np.save(buffer := io.BytesIO(), rows)
            self.rows_file.write_bytes(buffer.getvalue())


def store_at(run: RunFolder, key: str, names: Collection[str] = ()) -> Store:
    return Store(key, run if key == MAIN else RunFolder(run.root / "added" / key), tuple(names))


def place_of(corpus: Mapping[str, Any]) -> int:
    """Of its experts among the run's. A revision moves them to another folder, and keeps their place."""
    return corpus["place"] if "place" in corpus else 0 if corpus["experts"] == MAIN else int(corpus["experts"])


def stores(run: RunFolder, manifest: Manifest) -> list[Store]:
    """In the order in which they were trained, which is the order of their experts."""
    keys = {name: corpus["experts"] for name, corpus in manifest.corpora.items()}
    places = {corpus["experts"]: place_of(corpus) for corpus in manifest.corpora.values()}
    in_order = sorted(places, key=places.__getitem__)
    found = (store_at(run, key, [name for name in keys if keys[name] == key]) for key in in_order)
    return [
        dataclasses.replace(store, update_file=update_file(run, key))
        if (key := manifest.corpora[store.names[0]].get("update"))
        else store
        for store in found
    ]


def store_of(run: RunFolder, manifest: Manifest, name: str) -> Store:
    require_known(run, manifest, name)
    return next(store for store in stores(run, manifest) if name in store.names)


def update_file(run: RunFolder, key: str) -> epath.Path:
    return run.root / "updates" / key / "units.npz"


def files_to_answer(run: RunFolder, manifest: Manifest) -> list[epath.Path]:
    """All but the checkpoints and the run's own manifest."""
    files = [catalog_file(run, corpus["catalog"]) for corpus in manifest.corpora.values()]
    for store in stores(run, manifest):
        own: tuple[epath.Path | None, ...]
        own = store.folder.manifest_file, store.folder.directory_file, store.rows_file, store.update_file
        own += store.folder.keys_file, *(store.folder.primer / name for name in primer.FILES)
        files += [file for file in own if file and file != run.manifest_file and file.exists()]
    return files


def summed(run: RunFolder, manifest: Manifest) -> Manifest:
    """A file keeps the sum that it has, so that damage is not made good by a later write."""
    used = tuple(f"{path.relative_to(run.root)}/" for path in _used(run, manifest))
    kept = {name: value for name, value in manifest.sums.items() if name.startswith(used)}
    return dataclasses.replace(manifest, sums=sums.completed(run.root, kept, files_to_answer(run, manifest)))


def catalog_file(run: RunFolder, key: str) -> epath.Path:
    return run.root / "corpora" / key / "catalog.npz"


def catalogs(run: RunFolder, manifest: Manifest) -> Catalogs:
    """It checks every sum first."""
    sums.verify(run.root, manifest.sums)
    by_name = {name: Catalog.load(catalog_file(run, one["catalog"])) for name, one in manifest.corpora.items()}
    return Catalogs(by_name, bool(withholding(run, manifest)))


def withholding(run: RunFolder, manifest: Manifest) -> list[Store]:
    """The stores whose experts were trained on text which has since been changed or forgotten."""
    return [store for store in stores(run, manifest) if manifest.corpora[store.names[0]].get("withheld")]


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
    if any(corpus["experts"] == MAIN for corpus in manifest.corpora.values()):
        manifest = run.naming(manifest)
    else:
        descends = 0 in map(place_of, manifest.corpora.values())
        manifest = dataclasses.replace(manifest, inputs=manifest.inputs if descends else {}, data=None, checkpoints={})
    summed(run, manifest).write(run.manifest_file)
    sweep(run)


def sweep(run: RunFolder, sparing: Collection[epath.Path] = ()) -> None:
    """Deletes what the manifest no longer names."""
    _delete(path for path in _unused(run, run.manifest) if path not in sparing)


def make_room(run: RunFolder, manifest: Manifest) -> None:
    """Deletes now what committing `manifest` would, as far as no answer reads it."""
    answering = {store.folder.root for store in stores(run, run.manifest)}
    for folder in [*_unused(run, manifest)]:
        if folder.parent == run.root:
            _delete([folder] if folder.name in _NOT_FOR_ANSWERS else [])
        elif folder in answering and not os.path.islink(folder):
            _delete(folder / name for name in _NOT_FOR_ANSWERS if (folder / name).exists())
        elif folder.parent.name == "added" and folder not in answering:
            _delete([folder])


def _delete(folders: Iterable[epath.Path]) -> None:
    for folder in [*folders]:
        try:
            if os.path.islink(folder):
                warn(f"{folder} was a link. What it led to, {folder.resolve()}, is no longer used: delete it yourself.")
                os.unlink(folder)
            else:
                folder.rmtree()
        except OSError as error:
            raise RingError(f"{folder} is no longer part of the run, but cannot be deleted ({error}).") from None


def _used(run: RunFolder, manifest: Manifest) -> Iterator[epath.Path]:
    for parent, field in _PARENTS.items():
        keys = [corpus.get(field) for corpus in manifest.corpora.values()]
        keys += [str(manifest.additions)] if manifest.pending and field != "update" else []
        yield from (run.root / parent / key for key in keys if key)
    if any(corpus["experts"] == MAIN for corpus in manifest.corpora.values()):
        yield from (run.root / name for name in _OF_THE_FIRST_EXPERTS)


def _unused(run: RunFolder, manifest: Manifest) -> Iterator[epath.Path]:
    keyed = (folder for parent in _PARENTS for folder in LiteralPath(run.root / parent).glob("*"))
    first = (run.root / name for name in _OF_THE_FIRST_EXPERTS)
    used = {*map(os.fspath, _used(run, manifest))}
    ours = [*(folder for folder in keyed if KEY.fullmatch(folder.name)), *(path for path in first if path.exists())]
    return (folder for folder in ours if os.fspath(folder) not in used)
