"""`ring update`."""

import contextlib
import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax.config import recipe
from ring_jax.config.bindings import read_bindings
from ring_jax.config.settings import Settings
from ring_jax.console import doing, never_silent, say, warn
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog, fingerprint_array, id_fingerprint, unit_fingerprint
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.data.chat import Chat
from ring_jax.data.shape import UnitShape
from ring_jax.errors import require
from ring_jax.jobs import preparing, revising
from ring_jax.jobs.adding import Addition, require_nothing_pending
from ring_jax.jobs.revising import Changes
from ring_jax.jobs.updating import Tutor
from ring_jax.jobs.writing import writing
from ring_jax.loading import memory_of
from ring_jax.model.base import Base
from ring_jax.placement.startup import start
from ring_jax.platform import cluster, hosts
from ring_jax.platform.storage import explaining_a_full_disk
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest

_MOST_NEW, _ALWAYS_FEW = 0.25, 16
"""With more new units than this share of the corpus, and than this number, training its experts again is quicker."""


@explaining_a_full_disk()
@never_silent()
def update(
    run: epath.PathLike,
    corpus: epath.PathLike,
    name: str | None = None,
    *,
    dry_run: bool = False,
    erase: bool = False,
    base: epath.PathLike | None = None,
    report: Callable[[Changes], object] | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Changes:
    """Brings one of a run's corpora up to date with these documents, and says what differed. The same call resumes.

    Args:
        name: which corpus. It may be left out for the one named main, or for a run's only one.
        dry_run: changes nothing.
        erase: trains the corpus's experts again, so that no weight holds the old text.
        report: is given the changes before anything is trained.
        gin_files: with `gin_params`, applied to the settings that the corpus was first given.
    """
    bindings, folder = read_bindings(gin_files, gin_params), RunFolder.at(run)
    names = [*folder.manifest.corpora]
    require(name or MAIN in names or len(names) == 1, f"Say which corpus to update, with --name: {', '.join(names)}.")
    name = name or (MAIN if MAIN in names else names[0])
    cluster.join(Settings.from_dict({"hardware": bindings.changes.get("hardware", {})}).hardware.host_timeout)
    inputs = hosts.on_primary(lambda: preparing.checksums(run, corpus=corpus))

    with contextlib.nullcontext() if dry_run else writing(folder):
        with hosts.together():
            manifest = folder.manifest
            store = corpora.store_of(folder, manifest, name)
            revising.require_finished(folder, store)
            settings, found = revising.settings_of(store, bindings.changes), stored_base(folder, base)
            before = corpora.catalogs(folder, manifest).by_name
            old = before[name]
            doing("comparing the documents with the run")
            catalog, units = _compared(corpus, store, settings, found, old)
        changes, entry = Changes.between(old, catalog), manifest.corpora[name]
        if report:
            report(changes)
        for document in changes.new:
            if id_fingerprint(document).hex() in entry.get("forgotten", ()):
                warn(f"{document!r} was forgotten, but is still in {corpus}, so it counts as new.")
        afresh = _needs_new_experts(store, settings, catalog, units) or (erase and (changes or _is_revised(entry)))
        if afresh:
            _check_replaceable(store, name, old, catalog, erase)
        elif 2 * len(changes.gone) > len(old.ids):
            warn("Most of the documents are gone. If --corpus was only a part of them, update again with them all.")
        if not afresh and all(np.array_equal(array, old.arrays[key]) for key, array in catalog.arrays.items()):
            say("The run is up to date.")
            hosts.on_primary(lambda: None if dry_run else corpora.sweep(folder))  # What a kill may have left.
            return changes
        say(
            f"To train: the experts of {name}, on all {len(catalog.unit_fingerprints):,} units."
            if afresh
            else f"To train: addresses for {len(units):,} new units."
        )
        if dry_run:
            return changes
        if afresh:
            Addition("update", folder, name, settings, bindings.text, inputs, base, corpus, replace=name).run()
        else:
            require_nothing_pending(folder, manifest, "update", name)
            _revise(
                folder,
                dataclasses.replace(manifest, pending=None),
                store,
                before,
                name,
                catalog,
                units,
                settings,
                found,
            )
    return changes


def _is_revised(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("withheld") or entry.get("update"))


def _needs_new_experts(store: Store, settings: Settings, catalog: Catalog, units: Sequence[Unit]) -> bool:
    if not settings.addressing.alone:  # A single pass knows nothing of addresses.
        return bool(units)
    return len(store.names) == 1 and len(units) > max(_MOST_NEW * len(catalog.unit_fingerprints), _ALWAYS_FEW)


def _check_replaceable(store: Store, name: str, old: Catalog, new: Catalog, erase: bool) -> None:
    """Unlike any other update, this deletes the old experts."""
    advice = "Leave out --erase, then run `ring forget RUN --erase`." if erase else "Add new ones with `ring add`."
    require(
        len(store.names) == 1,
        f"{' and '.join(store.names)} share experts, which {name}'s files alone cannot train again. {advice}",
    )
    require(
        erase or set(old.ids) & set(new.ids) or np.isin(new.unit_fingerprints, old.unit_fingerprints).any(),
        f"--corpus has no document or passage in common with {name}. Check the path. --erase would replace it all.",
    )


def _compared(
    corpus: epath.PathLike, store: Store, settings: Settings, base: Base, old: Catalog
) -> tuple[Catalog, list[Unit]]:
    """The documents' catalog, and those of their units that the experts cannot recite."""
    report = store.folder.prepared / "report.json"
    in_tokens = not report.exists() or json.loads(report.read_text())["lengths"]["unit"] == "tokens"
    with tempfile.TemporaryDirectory(prefix="ring-") as scratch:
        data = preparing.prepare(corpus, scratch, base=base if in_tokens else None, settings=Settings(settings.data))
        say(data.summary())
        known = np.isin(fingerprint_array(map(unit_fingerprint, data.units)), revising.learned(store, old))
        catalog, units = data.catalog, [data.units[number] for number in np.flatnonzero(~known).tolist()]
    covered = dict(zip(old.ids, old.coverages, strict=True))
    coverages = np.array([*map(covered.get, catalog.ids, catalog.coverages)], np.uint8)
    return dataclasses.replace(catalog, coverages=coverages, question_fingerprints=old.question_fingerprints), units


def _revise(
    folder: RunFolder,
    manifest: Manifest,
    store: Store,
    before: Mapping[str, Catalog],
    name: str,
    catalog: Catalog,
    units: Sequence[Unit],
    settings: Settings,
    base: Base,
) -> None:
    more, shape = None, UnitShape(**manifest.corpora[name]["shape"])
    # The work's folder is named after all that it depends on, so that only the same update resumes from it.
    work = json.dumps([manifest.corpora, settings.experiment(), [unit.text for unit in units]]).encode()
    scratch = corpora.update_file(folder, str(int(hashlib.sha256(work).hexdigest()[:12], 16))).parent
    hosts.on_primary(lambda: corpora.sweep(folder, sparing=scratch))
    if units:
        chat, trained = Chat(base), Settings.from_stored(store.folder.manifest.settings)
        settings = dataclasses.replace(recipe.resolved(settings), experts=trained.experts)
        placement = start(settings, base.architecture)
        doing("loading the run")
        more = Tutor(memory_of(folder, store, base, chat, placement), settings, placement, scratch).learn(units)
        shape = UnitShape.covering([shape, UnitShape.measure(chat, units, by_openings=False)])
    hosts.on_primary(
        lambda: corpora.commit(
            folder, revising.revised(folder, manifest, store, before, name, catalog, more, shape=vars(shape))
        )
    )
