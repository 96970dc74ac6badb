"""`ring forget`."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from ring_jax.config.bindings import read_bindings
from ring_jax.config.settings import Settings
from ring_jax.console import never_silent, say, warn
from ring_jax.corpus.store.catalog import Catalog, id_fingerprint
from ring_jax.corpus.store.catalogs import MAIN, source_of
from ring_jax.errors import RingError, require
from ring_jax.jobs import revising
from ring_jax.jobs.adding import Addition
from ring_jax.jobs.writing import writing
from ring_jax.platform import cluster, hosts
from ring_jax.platform.storage import explaining_a_full_disk, full_disk_error
from ring_jax.run import corpora
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest


@explaining_a_full_disk()
def forget(
    run: epath.PathLike,
    *names: str,
    unfinished: bool = False,
    documents: Sequence[str] | str = (),
    erase: bool = False,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Removes corpora from a run for good: their experts, router rows, fingerprints, prepared data and logs.

    Args:
        unfinished: drops the addition that is under way, if any.
        documents: single documents, as an answer's `source` names them. They are never recalled again, but the weights
            and the prepared data still hold their text.
        erase: then trains again all experts that hold forgotten or outdated text, and deletes the old ones with their
            data. The other arguments are for this alone.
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
        hosts.on_primary(lambda: _drop(folder, names, unfinished, documents))
        holding = corpora.withholding(folder, folder.manifest)
        if documents and holding and not erase:
            warn(
                "It will not be recalled again. But the weights still hold its text, and so does the run's data/, "
                "until its experts are trained again. `ring forget RUN --erase` does that."
            )
        if erase and not holding:
            say("No weight holds text that was forgotten or changed, so there is nothing to erase.")
        for store in holding * erase:
            say(f"Training the experts of {', '.join(store.names)} again, without what was taken out.")
            name, settings = store.names[0], revising.settings_of(store, bindings.changes)
            inputs = {"catalogs": [folder.manifest.corpora[one]["catalog"] for one in store.names]}
            with never_silent():
                Addition("forget", folder, name, settings, bindings.text, inputs, base, into=name).run()


def _drop(folder: RunFolder, names: Sequence[str], unfinished: bool, documents: Sequence[str]) -> None:
    corpora.sweep(folder)
    manifest = folder.manifest
    pending = manifest.pending or {}
    held = [name for name in names if name in manifest.corpora or name != pending.get("name")]
    corpora.require_removable(folder, manifest, held)
    kept = {name: corpus for name, corpus in manifest.corpora.items() if name not in names}
    require(kept, f"{folder.root} would hold no corpus, and be the base model again. Delete the folder instead.")
    manifest = _without(folder, manifest, documents) if documents else dataclasses.replace(manifest, corpora=kept)
    # Experts that are being trained in place of others hold a copy of their corpora.
    touched = {*names, *(name for name in kept if manifest.corpora[name] != kept[name])}
    if pending and (unfinished or touched & {pending["name"], pending["into"]}):
        say(f"Dropping the unfinished addition of {pending['name']}.")
        pending = {}
    manifest = dataclasses.replace(manifest, pending=pending or None)
    try:
        corpora.commit(folder, manifest)
    except OSError as error:
        if not full_disk_error(error):
            raise
        corpora.make_room(folder, manifest)  # Forgetting is how a user frees space.
        corpora.commit(folder, manifest)


def _without(folder: RunFolder, manifest: Manifest, documents: Sequence[str]) -> Manifest:
    catalogs = dict(corpora.catalogs(folder, manifest).by_name)
    found = [*filter(None, (_found(folder, manifest, catalogs, document) for document in documents))]
    for name in dict(found):
        store = corpora.store_of(folder, manifest, name)
        revising.require_finished(folder, store)
        ids, old = {own for corpus, own in found if corpus == name}, catalogs[name]
        require(ids != set(old.ids), f"That would leave {name} with no document. Forget the whole corpus instead.")
        catalog = old.keeping(np.array([own not in ids for own in old.ids]))
        dropped, contents = len(old.unit_fingerprints) - len(catalog.unit_fingerprints), old.contents()
        if shared := len(set().union(*map(contents.__getitem__, ids))) - dropped:
            warn(f"Other documents have {shared:,} of the same passages, and those can still be recalled.")
        say(f"Forgetting {len(ids):,} document(s) of {name}, and {dropped:,} unit(s).")
        marks = {*manifest.corpora[name].get("forgotten", ()), *(id_fingerprint(own).hex() for own in ids)}
        manifest = revising.revised(folder, manifest, store, catalogs, name, catalog, forgotten=sorted(marks))
        catalogs[name] = catalog
    return manifest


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
        if any(id_fingerprint(own).hex() in manifest.corpora[name].get("forgotten", ()) for name, own in readings):
            say(f"{document!r} has been forgotten already.")
            return None
    sources = [source_of(name, own) for name, one in catalogs.items() for own in one.ids[:100_000]]
    hint = "".join(f" Did you mean {one!r}?" for one in difflib.get_close_matches(document, sources, 1))
    raise RingError(f"{folder.root} has no document {document!r}. Give it as an answer's source names it.{hint}")
