"""`ring forget`."""

import dataclasses
import difflib
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from ring_jax.commands.editing import erasing, replay
from ring_jax.commands.editing.revision import Revision
from ring_jax.console import never_silent, say, warn
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store import forgotten
from ring_jax.corpus.store.catalog import Catalog, unit_fingerprint
from ring_jax.corpus.store.catalogs import MAIN, source_of
from ring_jax.errors import RingError, require
from ring_jax.files.storage import explaining_a_full_disk, full_disk_error
from ring_jax.parallel import cluster, hosts
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.run.writing import writing
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings

_COPIES_SHOWN = 20


@explaining_a_full_disk()
@never_silent()
def forget(
    run: epath.PathLike,
    *names: str,
    unfinished: bool = False,
    documents: Sequence[str] | str = (),
    erase: bool | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Removes corpora from a run for good: their experts, router rows, fingerprints, prepared data and logs.

    Args:
        unfinished: drops the addition that is under way, if any.
        documents: single documents, as an answer's `source` names them. Their text, addresses and rows go at once.
        erase: then trains again the experts that hold removed text. That is the default where there are `documents`,
            and False puts it off.
    """
    folder, bindings = RunFolder.at(run), read_bindings(gin_files, gin_params)
    documents = [documents] if isinstance(documents, str) else documents
    require(
        names or unfinished or documents or erase,
        "Name a corpus to forget, or a --document. `ring info` lists corpora.",
    )
    require(not (names and documents), "Name corpora or documents, not both. An added corpus's document is NAME:ID.")
    folder.manifest  # noqa: B018
    cluster.join(Settings.from_dict(bindings.changes).hardware.host_timeout)
    with writing(folder):
        if names or unfinished:
            hosts.on_primary(lambda: _drop(folder, names, unfinished))
        if documents:
            _drop_documents(folder, documents, base, bindings.changes)
        holding = erasing.to_erase(folder, folder.manifest)
        if erase or (documents and erase is None):
            for name in holding:
                erasing.erase(folder, name, base, bindings)
            say(
                "No weight holds text that was forgotten or changed."
                + ("" if holding else " There was nothing to train.")
            )
        elif documents and holding:
            say("Its experts have been trained on it. `ring forget RUN --erase` trains them again, as `share` will.")
        if not holding:
            hosts.on_primary(lambda: corpora.sweep(folder))  # What a kill may have left.


def _drop(folder: RunFolder, names: Sequence[str], unfinished: bool) -> None:
    corpora.sweep(folder)
    manifest = folder.manifest
    pending = manifest.pending or {}
    held = [name for name in names if name in manifest.corpora or name != pending.get("name")]
    corpora.require_removable(folder, manifest, held)
    kept = {name: corpus for name, corpus in manifest.corpora.items() if name not in names}
    require(kept, f"{folder.root} would hold no corpus, and be the base model again. Delete the folder instead.")
    manifest = _without_pending(dataclasses.replace(manifest, corpora=kept), names, unfinished)
    try:
        corpora.commit(folder, manifest)
    except OSError as error:
        if not full_disk_error(error):
            raise
        corpora.make_room(folder, manifest)  # Forgetting is how a user frees space.
        corpora.commit(folder, manifest)


def _without_pending(manifest: Manifest, touched: Collection[str], anyway: bool = False) -> Manifest:
    """Experts that are being trained in place of others hold a copy of their corpora."""
    if (pending := manifest.pending) and (anyway or {pending["name"], pending["into"]} & {*touched}):
        say(f"Dropping the unfinished addition of {pending['name']}.")
        return dataclasses.replace(manifest, pending=None)
    return manifest


def _drop_documents(
    folder: RunFolder, documents: Sequence[str], moved_base: epath.PathLike | None, changes: Mapping[str, Any]
) -> None:
    """In one atomic write, however many corpora they are in."""
    manifest = folder.manifest
    with hosts.together():
        catalogs = corpora.catalogs(folder, manifest).by_name
        if not (found := {*filter(None, (_found(folder, manifest, catalogs, document) for document in documents))}):
            return
        kept = {name: np.array([(name, own) not in found for own in catalogs[name].ids]) for name, _ in sorted(found)}
        for name, mask in kept.items():
            require(mask.any(), f"That would leave {name} with no document. Forget the whole corpus instead.")
        base, changed = stored_base(folder, moved_base), {name: catalogs[name].keeping(kept[name]) for name in kept}

    stores, units = corpora.stores(folder, manifest), dict[bytes, Unit]()
    for store in stores:
        revision = Revision.of(folder, manifest, store.names[0], base, changes)
        units |= replay.texts(store, [*revision.catalogs.values()], revision.memory)
    texts = {
        (name, document): [units[mark] for mark, _ in own if mark in units]
        for name, catalog in catalogs.items()
        for document, own in catalog.layout().items()
    }
    staying = {key: own for key, own in texts.items() if key not in found}
    copies = {*forgotten.copies(map(texts.__getitem__, found), {unit for own in staying.values() for unit in own})}

    for store in (store for store in stores if changed.keys() & store.names):
        revision = Revision.of(folder, manifest, store.names[0], base, changes)
        left = {
            unit_fingerprint(unit): unit for (name, _), own in staying.items() if name in store.names for unit in own
        }
        manifest = revision.written(left, {name: changed[name] for name in store.names if name in changed})
        if store.folder.manifest.data:
            warn(f"The prepared data at {store.folder.manifest.data} is outside the run. Delete it yourself.")
    for name, catalog in changed.items():
        records = [
            forgotten.record_of(own, texts[name, own], copies) for corpus, own in sorted(found) if corpus == name
        ]
        manifest.corpora[name]["forgotten"] = [*manifest.corpora[name].get("forgotten", ()), *records]
        dropped = len(catalogs[name].unit_fingerprints) - len(catalog.unit_fingerprints)
        say(f"Forgetting {len(records):,} document(s) of {name}, and {dropped:,} unit(s).")
    manifest = _without_pending(manifest, changed)
    hosts.on_primary(lambda: corpora.commit(folder, manifest))

    removed = {mark for name, own in found for mark, _ in catalogs[name].layout()[own]}
    holders = {
        source_of(name, document): count
        for name, catalog in (dict(catalogs) | changed).items()
        for document, own in catalog.layout().items()
        if (count := sum(mark in removed or units.get(mark) in copies for mark, _ in own))
    }
    _tell_of_copies(folder, holders)


def _tell_of_copies(folder: RunFolder, holders: Mapping[str, int]) -> None:
    if not holders:
        return say("It will not be recalled again.")
    shown = [*holders][:_COPIES_SHOWN]
    listed = "".join(f"\n  {source}: {holders[source]:,} passage(s)" for source in shown)
    more = f"\n  and {len(holders) - len(shown):,} more" if len(shown) < len(holders) else ""
    command = shlex.join(["ring", "forget", str(folder.root), *(f"--document={source}" for source in shown)])
    warn(f"Its text can still be recalled, from copies in:{listed}{more}\nTo drop those documents too:\n  {command}")


def _found(
    folder: RunFolder, manifest: Manifest, catalogs: Mapping[str, Catalog], document: str
) -> tuple[str, str] | None:
    """Its corpus and its id, or None if it has been forgotten already."""
    prefix, _, rest = document.partition(":")
    meant = [(name, own) for name, own in ((prefix, rest), (MAIN, document)) if name in catalogs]
    for readings in (meant, [(name, document) for name in catalogs]):
        if held := [(name, own) for name, own in readings if own in catalogs[name].ids]:
            require(
                len(held) == 1, f"{document!r} could be any of: {', '.join(map(':'.join, held))}. Give one of those."
            )
            return held[0]
        if any(
            forgotten.names(one, own) for name, own in readings for one in manifest.corpora[name].get("forgotten", ())
        ):
            say(f"{document!r} has been forgotten already.")
            return None
    sources = [source_of(name, own) for name, one in catalogs.items() for own in one.ids[:100_000]]
    hint = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(document, sources, 1))
    raise RingError(f"{folder.root} has no document {document!r}. Give it as an answer's source names it.{hint}")
