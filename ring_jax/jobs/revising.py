"""Changes which documents a corpus has, with one atomic write and no change to its experts."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ring_jax.config import recipe
from ring_jax.config.settings import Settings
from ring_jax.corpus.store.catalog import Catalog
from ring_jax.errors import require
from ring_jax.run import corpora
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest, today
from ring_jax.run.updates import Update, in_use


@dataclasses.dataclass(frozen=True)
class Changes:
    """Document ids."""

    new: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    gone: tuple[str, ...] = ()
    unchanged: int = 0

    @classmethod
    def between(cls, old: Catalog, new: Catalog) -> Self:
        before, after = old.contents(), new.contents()
        added = tuple(name for name in after if name not in before)
        changed = tuple(name for name in after if before.get(name, after[name]) != after[name])
        gone = tuple(name for name in before if name not in after)
        return cls(added, changed, gone, len(after) - len(added) - len(changed))

    def __bool__(self) -> bool:
        return bool(self.new or self.changed or self.gone)


def require_finished(folder: RunFolder, store: Store) -> None:
    require(
        store.has_finished(store.folder.manifest.stages),
        f"{folder.root} has not finished training. Finish it with `ring train`.",
    )


def settings_of(store: Store, changes: Mapping[str, Any]) -> Settings:
    """Those that its corpus was given, for training it again."""
    manifest = store.folder.manifest
    asked = recipe.as_asked(manifest)
    settings = recipe.kept(asked.updated(changes), manifest)
    require(settings.experts == asked.experts, "The Experts settings are fixed by the run.")
    return settings


def learned(store: Store, catalog: Catalog) -> np.ndarray:
    """The fingerprints of the units that these experts can recite, as far as that is known."""
    if store.directory is None:
        return catalog.unit_fingerprints
    return (store.directory.joined(store.update.directory) if store.update else store.directory).fingerprints


def revised(
    folder: RunFolder,
    manifest: Manifest,
    store: Store,
    before: Mapping[str, Catalog],
    name: str,
    catalog: Catalog,
    more: Update | None = None,
    **entry: Any,
) -> Manifest:
    """Writes the corpus's new files, and returns the manifest that would put them to use.

    `store` and the catalogs `before` are those of `manifest`.
    """
    key, old = f"r{manifest.revisions + 1}", manifest.corpora[name]
    held = [catalog if other == name else before[other] for other in store.names]
    catalog.save(corpora.catalog_file(folder, key))
    update = earlier.joined(more) if (earlier := store.update) and more else earlier or more
    if update:  # A later unit exists only here, so dropping it erases it.
        update.keeping(in_use(update.directory.fingerprints, held)).save(corpora.update_file(folder, key))
    if store.directory is not None:
        withheld = old.get("residue", 0) + np.sum(~in_use(store.directory.fingerprints, held))
    else:
        withheld = old.get("withheld", 0) + np.sum(~in_use(before[name].unit_fingerprints, held))

    units = len(catalog.unit_fingerprints)
    entry = old | entry | {"catalog": key, "revised": today(), "request": None}
    entry["counts"] = old["counts"] | {"documents": len(catalog.coverages), "units": units}
    entry["shape"] = entry["shape"] | {"units": units}
    of_the_experts = {"update": key if update else None, "withheld": int(withheld)}
    entries = manifest.corpora | {name: entry}
    entries |= {other: entries[other] | of_the_experts for other in store.names}
    return corpora.summed(folder, dataclasses.replace(manifest, corpora=entries, revisions=manifest.revisions + 1))
