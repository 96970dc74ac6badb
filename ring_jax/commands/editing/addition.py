"""Trains new experts beside a run's own, or in place of some, and then makes them part of the run."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from etils import epath

from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.rehearsal import rehearse
from ring_jax.commands.editing import replay
from ring_jax.commands.train.experiment import Experiment
from ring_jax.commands.train.job import Job
from ring_jax.console import say
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import Records, is_written
from ring_jax.data.batch import Layout
from ring_jax.errors import require
from ring_jax.loading import memories_of
from ring_jax.model.weights import load_decoder
from ring_jax.parallel import hosts
from ring_jax.parallel.sharding import batch_shards
from ring_jax.recipes import recipe_of
from ring_jax.ring import Ring
from ring_jax.run import corpora, migrate
from ring_jax.run.base_model import stored_base
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest, today
from ring_jax.run.primer import Primer
from ring_jax.settings import Settings
from ring_jax.training import new_rows, preparing


@dataclasses.dataclass(frozen=True)
class Addition:
    """Its caller holds the run's lease."""

    command: Literal["add", "update", "forget"]
    """An update replaces a corpus. Forgetting trains what is left of `into` from the start."""
    folder: RunFolder
    name: str
    settings: Settings
    gin_text: str
    inputs: dict[str, Any]
    """What tells this addition's documents from another's."""
    base: epath.PathLike | None = None
    corpus: epath.PathLike | None = None
    questions: epath.PathLike | None = None
    general: epath.PathLike | None = None
    replace: str | None = None
    into: str | None = None
    replay: bool = False
    carried: preparing.Carried = preparing.Carried()
    """For an update: documents whose files cannot be read, and what is to stay forgotten."""

    @property
    def digest(self) -> str:
        fixed: dict[str, Any] = self.settings.experiment() | {"experts": None}
        asked = {name: getattr(self, name) for name in ("name", "replace", "into", "replay", "inputs")}
        return hashlib.sha256(json.dumps(asked | {"settings": fixed}, sort_keys=True).encode()).hexdigest()

    def run(self, restart: bool = False) -> None:
        folder = self.folder
        with hosts.together():
            manifest = self._with_pending(folder.manifest, restart)
            stores, store = corpora.stores(folder, manifest), corpora.store_at(folder, str(manifest.additions))
            former = next((one for one in stores if (self.into or self.replace) in one.names), None)
            # The oldest store's adapter reads for all. Any other keeps the primer, for when it is the oldest.
            experiment = self._experiment(manifest, store, reads=former == stores[0])
            if Primer.exists(stores[0].folder.primer):
                experiment = dataclasses.replace(experiment, primer=Primer.load(stores[0].folder.primer))
            requests = preparing.read_general(self.general, self.settings.data.fields)
            if former and self.command != "add" and not self.general:
                requests = replay.general(former) or requests
        hosts.on_primary(lambda: corpora.commit(folder, manifest))
        job = dataclasses.replace(Job.start(experiment, requests, self.gin_text), carried=self.carried)
        if former and (self.into or self.command == "update"):
            job = self._taking_over(job, former)
        trained = job.run()

        others = [one for one in stores if one is not former]
        rows = _router_rows(trained, job, folder, others) if others and trained.library.base.experts.gated else None
        # With no routers to fit, they can take the former experts' place, which says whose adapter reads.
        place = {"place": corpora.place_of(manifest.corpora[former.names[0]])} if former and former.directory else {}
        moved = former.names if former and self.into else ()
        hosts.on_primary(lambda: self._commit(manifest, store, moved, rows, place))

    def _with_pending(self, manifest: Manifest, restart: bool) -> Manifest:
        if manifest.pending and manifest.pending["request"] == self.digest:
            return manifest
        if not restart:
            require_nothing_pending(self.folder, manifest, self.command, self.name)
        pending = {"name": self.name, "into": self.into, "request": self.digest, "command": self.command}
        return dataclasses.replace(manifest, additions=manifest.additions + 1, pending=pending)

    def _experiment(self, manifest: Manifest, store: Store, reads: bool) -> Experiment:
        has_adapter = recipe_of(self.settings).HAS_PRIMER
        settings = self.settings.updated({"reading": {"questions": 0}}) if has_adapter and not reads else self.settings
        base, stages = stored_base(self.folder, self.base), manifest.all_stages
        if self.corpus is None:
            return Experiment(store.folder, settings, base, None, None, None, None, stages, self.inputs)
        files = {"corpus": self.corpus, "questions": self.questions, "general": self.general}
        return Experiment.check(out=store.folder.root, settings=settings, base=base, stages=stages, **files)

    def _taking_over(self, job: Job, former: Store) -> Job:
        """An address recites nothing once its expert has changed, so an addressed memory is always replayed."""
        folder, is_prepared = self.folder, job.experiment.folder.manifest_file.exists()
        if self.command == "add":
            memory, replays = _memory(job, folder, former), self.replay or former.directory is not None
            units = replay.replayed(memory, former, job.settings.seed) if replays and not is_prepared else []
            held = [memory.catalog.by_name[name] for name in former.names] if units and former.directory else []
            asked = [dataclasses.replace(one, document=None) for one in replay.questions(former, held)]
            return dataclasses.replace(job, continued=memory, carried=preparing.Carried((), asked, units))
        if is_prepared:
            return job
        catalogs = corpora.catalogs(folder, folder.manifest).by_name
        own = {name: catalogs[name] for name in former.names}
        carried = self.carried._replace(questions=replay.questions(former, [*own.values()]))
        if not self.corpus:
            left = replay.remaining(former, [*own.values()], lambda: _memory(job, folder, former))
            carried = carried._replace(documents=replay.documents(own, left))
        return dataclasses.replace(job, carried=carried)

    def _commit(
        self, manifest: Manifest, store: Store, moved: Sequence[str], rows: np.ndarray | None, place: dict[str, int]
    ) -> None:
        store.save_rows(rows)
        held = {name: corpus for name, corpus in manifest.corpora.items() if name != self.replace}
        if self.command == "update":  # It keeps its place, which says which corpus wins a contradiction.
            held = {**manifest.corpora}
        if self.corpus is not None:
            held[self.name] = self._catalogued(store)
            if self.carried.sieve and self.carried.sieve.standing:
                held[self.name]["forgotten"] = self.carried.sieve.standing
        # Experts that were trained further still hold what had been taken out of them.
        withheld = held[moved[0]].get("withheld", 0) if moved and self.command == "add" else 0
        holders = [*range(1, 1 + store.folder.manifest.settings["experts"]["count"])] if withheld else []
        for name in (self.name, *moved):
            own = {field: x for field, x in held[name].items() if field not in (*migrate.RETIRED_FIELDS, "place")}
            held[name] = own | place | {"experts": store.key, "withheld": withheld, "holders": holders}
        corpora.commit(self.folder, dataclasses.replace(manifest, corpora=held, pending=None))

    def _catalogued(self, store: Store) -> dict[str, Any]:
        [entry], data = store.folder.manifest.corpora.values(), Prepared(store.folder.prepared)
        documents = entry["counts"]["documents"] - data.report["provenance"].get("replayed", 0)
        catalog = data.catalog.keeping(np.arange(len(data.documents)) < documents)
        catalog.save(corpora.catalog_file(self.folder, store.key))
        units = len(catalog.unit_fingerprints)
        entry |= {"counts": entry["counts"] | {"documents": documents, "units": units}, "catalog": store.key}
        return entry | {"shape": entry["shape"] | {"units": units}, "added": today(), "request": self.digest}


def require_nothing_pending(folder: RunFolder, manifest: Manifest, command: str, name: str) -> None:
    """Work that has saved nothing yet can be dropped. So can an update or erasure that a later one makes stale."""
    if pending := manifest.pending:
        begun = pending.get("command", "add")
        require(
            (begun != "add" and command != "add" and name == pending["name"])
            or not corpora.store_at(folder, str(manifest.additions)).folder.latest("cpt"),
            f"{folder.root} is in the middle of adding {pending['name']}, with other files or settings than these. "
            f"Repeat that `ring {begun}` to finish it, or drop its work with "
            + ("--restart." if command == "add" else "`ring forget RUN --unfinished`."),
        )


def _memory(job: Job, folder: RunFolder, store: Store) -> Memory:
    bare = load_decoder(job.experiment.base, job.settings.experts, job.placement.execution, untrained=False)
    return next(memories_of(folder, folder.manifest, [store], bare, job.chat, job.placement.decode_batch))[1]


def _router_rows(trained: Ring, job: Job, folder: RunFolder, others: Sequence[Store]) -> np.ndarray:
    """What the earlier experts recite for this is never written to disk."""
    say("Fitting the new router row, against examples that the earlier experts write.")
    model = trained.library.model
    memories = [
        one for _, one in memories_of(folder, folder.manifest, others, model, job.chat, job.placement.decode_batch)
    ]
    earlier, settings = Library(memories), trained.settings
    units, answered = Prepared(trained.folder.prepared).units, trained.folder.data / "general"
    sample = np.random.default_rng(settings.seed).permutation(len(units))[: new_rows.SAMPLED_UNITS]
    mesh, length = model.execution.mesh, max(settings.sft.length or 0, 2 * earlier.shape.longest_block)
    rows, kept = new_rows.fit_rows(
        earlier.model,
        model,
        [unit for memory in memories for unit in rehearse(memory, new_rows.SAMPLED_UNITS, settings.seed)],
        [units[index] for index in sample],
        Records(answered, Instruction) if is_written(answered) else (),
        chat=job.chat,
        layout=Layout(batch_shards(mesh), length, mesh, length, tuple(job.chat.opening)),
        opening_tokens=max(earlier.shape.opening_tokens, trained.library.shape.opening_tokens),
    )
    say(f"The shared router keeps {kept:.1%} of each corpus's own choices on those examples.")
    return rows
