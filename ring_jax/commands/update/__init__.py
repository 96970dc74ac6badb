"""`ring update`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath

from ring_jax.commands.editing import erasing, replay
from ring_jax.commands.editing.addition import Addition, require_nothing_pending
from ring_jax.commands.editing.revision import Revision
from ring_jax.commands.update.changes import Changes, Edition
from ring_jax.commands.update.new_units import AddressTrainer
from ring_jax.console import never_silent, say, warn
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import Catalog, fingerprint_array
from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.shape import UnitShape
from ring_jax.errors import require
from ring_jax.files.storage import explaining_a_full_disk
from ring_jax.parallel import cluster, hosts
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base
from ring_jax.run.folder import RunFolder
from ring_jax.run.writing import writing
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings
from ring_jax.training import preparing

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
    allow_drop: bool = False,
    unforget: Sequence[str] | str = (),
    base: epath.PathLike | None = None,
    report: Callable[[Changes], object] | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Changes:
    """Brings one of a run's corpora up to date with these documents, and says what differed. The same call resumes.

    Args:
        name: which corpus. It may be left out for the one named main, or for a run's only one.
        dry_run: changes nothing.
        erase: also trains again the experts that hold old text.
        allow_drop: lets the update drop most of the corpus.
        unforget: forgotten documents that are to be learned again, by their ids in `corpus`.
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
            revision = Revision.of(folder, folder.manifest, name, stored_base(folder, base), bindings.changes)
            edition = Edition.read(corpus, revision, name, [unforget] if isinstance(unforget, str) else unforget)
        old, changes = revision.catalogs[name], edition.changes
        if report:
            report(changes)
        known = old.unit_fingerprints if revision.directory is None else revision.directory.fingerprints
        units = [*itertools.compress(edition.units.values(), ~np.isin(fingerprint_array(edition.units), known))]
        afresh = _needs_new_experts(revision, edition, units, erase)
        if not allow_drop and (loss := _great_loss(name, old, edition, afresh)):
            require(dry_run, loss)
            warn(loss)
        differs = old.layout() != edition.catalog.layout() or edition.sieve.lifted
        if afresh:
            say(f"To train: the experts of {name}, on all {len(edition.units):,} units.")
        else:
            say(f"To train: addresses for {len(units):,} new units." if differs else "The run is up to date.")
        if changes.changed and "read_in_format" in revision.manifest.corpora[name]:
            say(
                "This corpus was read by an earlier ring-jax, which made some mistakes that this one does not. So a "
                "document may count as changed though its file is the same. Only the units that differ are new."
            )
        if dry_run:
            return changes
        if afresh:
            carried = preparing.Carried(edition.unreadable, sieve=edition.sieve)
            given = revision.settings, bindings.text, inputs | {"forgotten": edition.sieve.standing}, base, corpus
            Addition("update", folder, name, *given, replace=name, carried=carried).run()
        elif differs:
            _revise(revision, name, edition, units)
        if erase and revision.store.names[0] in erasing.to_erase(folder, folder.manifest):
            erasing.erase(folder, revision.store.names[0], base, bindings)
        hosts.on_primary(lambda: corpora.sweep(folder))  # What a kill may have left.
    return changes


def _needs_new_experts(revision: Revision, edition: Edition, units: Sequence[Unit], erase: bool) -> bool:
    names, directory = revision.store.names, revision.directory
    if directory is None:
        require(
            len(names) == 1 or not units,
            f"{' and '.join(names)} share experts, which one's files cannot train again. Add new ones with `ring add`.",
        )
        return bool(units) or (erase and len(names) == 1 and bool(edition.changes or revision.entry.get("withheld")))
    if len(names) > 1:
        return False
    outside = bool(units) or not directory.in_expert.all()
    return (erase and outside) or len(units) > max(_MOST_NEW * len(edition.units), _ALWAYS_FEW)


def _great_loss(name: str, old: Catalog, edition: Edition, afresh: bool) -> str | None:
    """What a wrong --corpus looks like. A document that only has another id is not lost."""
    before, advice = old.layout(), "Check that --corpus has all of its documents. If you mean it, give --allow-drop."
    dropped = sum(not dict(before[one]).keys() <= edition.units.keys() for one in edition.changes.gone)
    if 2 * dropped > len(before):
        return f"This would drop {dropped:,} of the {len(before):,} documents of {name}. {advice}"
    is_unrelated = not np.isin(edition.catalog.unit_fingerprints, old.unit_fingerprints).any()
    if afresh and is_unrelated and (dropped or len(edition.units) > _ALWAYS_FEW):  # Its ids may be the same by chance.
        return f"This would drop all {len(old.unit_fingerprints):,} units of {name}: none is in common. {advice}"
    return None


def _revise(revision: Revision, name: str, edition: Edition, units: Sequence[Unit]) -> None:
    folder, store = revision.folder, revision.store
    require_nothing_pending(folder, revision.manifest, "update", name)
    catalogs = revision.catalogs | {name: edition.catalog}
    texts = replay.texts(store, [*catalogs.values()], revision.memory, edition.units.values())
    added, shape = None, UnitShape(**revision.manifest.corpora[name]["shape"])
    if units:
        scratch = revision.scratch([unit.text for unit in units])
        added = AddressTrainer(revision.memory(), revision.trained, revision.placement, scratch).learn(units)
        longest = int(added.directory.lengths.max()) + TAG_TOKENS // 2
        shape = dataclasses.replace(shape, longest_block=max(shape.longest_block, longest))
    manifest = revision.written(texts, {name: edition.catalog}, added)
    entry = manifest.corpora[name]
    entry.pop("read_in_format", None)
    entry |= {"shape": vars(shape) | {"units": len(edition.units)}, "forgotten": edition.sieve.standing}
    hosts.on_primary(lambda: corpora.commit(folder, dataclasses.replace(manifest, pending=None)))
