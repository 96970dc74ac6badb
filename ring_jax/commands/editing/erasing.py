"""Takes removed text out of the weights, by training again the experts that held it."""

import dataclasses

import numpy as np
from etils import epath

from ring_jax.commands.editing import replay
from ring_jax.commands.editing.addition import Addition
from ring_jax.commands.editing.revision import Replacement, Revision
from ring_jax.commands.train.experiment import Experiment
from ring_jax.commands.train.job import Job
from ring_jax.console import say
from ring_jax.corpus.records import Precut, Unit
from ring_jax.errors import require
from ring_jax.parallel import hosts
from ring_jax.run import corpora, hub
from ring_jax.run.base_model import stored_base
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.run.primer import Primer
from ring_jax.run.writing import writing
from ring_jax.settings.bindings import Bindings
from ring_jax.settings.data import Teacher
from ring_jax.training import preparing


def to_erase(folder: RunFolder, manifest: Manifest) -> list[str]:
    """A corpus of each store that holds something of a removed unit."""
    firsts = {store.names[0]: manifest.corpora[store.names[0]] for store in corpora.stores(folder, manifest)}
    return [name for name, corpus in firsts.items() if corpus.get("withheld") or corpus.get("unswept")]


def erase(folder: RunFolder, name: str, moved_base: epath.PathLike | None, bindings: Bindings) -> None:
    """The caller holds the run's lease. The run answers meanwhile, and the same call resumes."""
    with hosts.together():
        base = stored_base(folder, moved_base)
        revision = Revision.of(folder, folder.manifest, name, base, bindings.changes)
    store, catalogs = revision.store, [*revision.catalogs.values()]
    if revision.entry.get("withheld") and revision.directory is None:  # Its routers know every unit.
        say(f"Training all the experts of {', '.join(store.names)} again, without what was taken out.")
        inputs = {"catalogs": [revision.manifest.corpora[one]["catalog"] for one in store.names]}
        return Addition("forget", folder, name, revision.settings, bindings.text, inputs, moved_base, into=name).run()

    units = replay.texts(store, catalogs, revision.memory)
    if revision.entry.get("unswept"):
        swept = revision.written(units, {})
        hosts.on_primary(lambda: corpora.commit(folder, swept))
        revision = Revision.of(folder, folder.manifest, name, base, bindings.changes)
    if revision.entry["withheld"]:
        scratch = revision.scratch("erase")
        replacement = _retrained(revision, units, RunFolder(scratch / "experts"), bindings.text)
        taught = retaught(revision, units, RunFolder(scratch / "heads"), bindings.text)
        erased = revision.written(units, {}, replacement=replacement, retaught=taught)
        hosts.on_primary(lambda: corpora.commit(folder, erased))


def _retrained(revision: Revision, units: dict[bytes, Unit], scratch: RunFolder, gin_text: str) -> Replacement:
    """From the base model's weights, on the units that those experts have left."""
    directory, holders = revision.directory, tuple(revision.entry["holders"])
    assert directory is not None
    stale = np.isin(directory.experts, holders)
    wanted = directory.fingerprints[stale].view("V16").tolist()
    replay.require_all(revision.store, wanted, units)
    say(
        f"Erasing: training {len(holders):,} of the {revision.trained.experts.count:,} expert(s) of "
        f"{', '.join(revision.store.names)} again, on their {len(wanted):,} remaining unit(s)."
    )
    if not wanted:
        return Replacement(holders, None)
    settings = dataclasses.replace(revision.settings, teacher=Teacher())
    settings = settings.updated(
        {"experts": {"count": len(np.unique(directory.experts[stale]))}, "addressing": {"embedder": None}}
    )
    experiment = Experiment(
        scratch, settings, revision.base, None, None, None, None, ("cpt",), {}, Primer.of(revision.base, {}, None)
    )
    carried = preparing.Carried(Precut.each([units[mark] for mark in wanted]))
    dataclasses.replace(Job.start(experiment, (), gin_text), carried=carried, beside=directory).run()
    return Replacement(holders, scratch)


def retaught(revision: Revision, units: dict[bytes, Unit], scratch: RunFolder, gin_text: str) -> RunFolder:
    """The keys, the search gates and the answer adapter, trained from the primer on what the store now holds."""
    store, catalogs = revision.store, revision.catalogs
    unmemorised = {"cpt": {"steps": 0}, "experts": {"count": 1}, "addressing": {"parameters_per_token": 0}}
    settings = dataclasses.replace(revision.settings, teacher=Teacher()).updated(unmemorised)
    primer = Primer.load(store.folder.primer) if Primer.exists(store.folder.primer) else None
    if primer and store.folder.keys_file.exists():
        settings = settings.updated({"addressing": {"embedder": primer.embedder}})
    stages = tuple(store.folder.finished_stages())
    experiment = Experiment(scratch, settings, revision.base, None, None, None, None, stages, {}, primer)
    carried = preparing.Carried(replay.documents(catalogs, units), replay.questions(store, [*catalogs.values()]))
    dataclasses.replace(Job.start(experiment, (), gin_text), carried=carried).run()
    return scratch


def before_copying(
    run: epath.PathLike, moved_base: epath.PathLike | None, bindings: Bindings, name: str | None = None
) -> None:
    """So that no expert which holds removed text leaves the run. With a `name`, only that corpus's are erased."""
    folder = hub.located(run)

    def waiting() -> list[str]:
        names = to_erase(folder, folder.manifest)
        return [one for one in names if not name or one in corpora.store_of(folder, folder.manifest, name).names]

    if not waiting():
        return
    require(
        not hub.is_fetched(run),
        f"{run} holds text that was changed or forgotten, which must be erased first. Download it to a folder with "
        "`hf download --local-dir`, and give that.",
    )
    say("The run holds text that was changed or forgotten, so that is erased first.")
    with writing(folder):
        for one in waiting():
            erase(folder, one, moved_base, bindings)
