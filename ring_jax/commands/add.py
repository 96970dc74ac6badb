"""`ring add`."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from ring_jax.config import recipe
from ring_jax.config.bindings import read_bindings
from ring_jax.config.settings import Settings, Teacher
from ring_jax.console import never_silent, say, warn
from ring_jax.corpus.records import Document, Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import Records, is_written
from ring_jax.data.batch import Layout
from ring_jax.errors import require
from ring_jax.jobs import preparing
from ring_jax.jobs.experiment import Experiment
from ring_jax.jobs.job import Job
from ring_jax.jobs.writing import writing
from ring_jax.loading import load, memories_of, stored_base
from ring_jax.model.weights import load_decoder
from ring_jax.platform import cluster, hosts
from ring_jax.platform.sharding import batch_shards
from ring_jax.platform.storage import explaining_a_full_disk
from ring_jax.ring import Ring
from ring_jax.run import checkpoints, corpora
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES, Manifest, today
from ring_jax.search.library import Library
from ring_jax.search.memory import Memory
from ring_jax.search.rehearsal import rehearse
from ring_jax.training import new_rows

_NAME = re.compile(r"\w[\w.-]{0,63}")
_MOST_REPLAYED = 10_000


@dataclasses.dataclass(frozen=True)
class _Request:
    name: str
    replace: str | None
    into: str | None
    replay: bool
    inputs: dict[str, str | None]
    settings: dict[str, Any]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(vars(self), sort_keys=True).encode()).hexdigest()


@explaining_a_full_disk()
@never_silent()
def add(
    run: epath.PathLike,
    corpus: epath.PathLike,
    name: str | None = None,
    *,
    questions: epath.PathLike | None = None,
    general: epath.PathLike | None = None,
    replace: str | None = None,
    into: str | None = None,
    replay: bool = False,
    restart: bool = False,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Trains a new Knowledge Expert on a corpus, and returns the whole model. The same call again resumes.

    Args:
        replace: a corpus that this one takes the place of, once it is trained. It gives the default `name`.
        into: a corpus whose expert is trained further, as in the paper, in place of a new one.
        replay: with `into`, also trains on what that expert can recite.
        restart: drops an unfinished addition that is not this one.
        base: where the base model is now, if it has moved.
        gin_files: with `gin_params`, applied to the settings that the run was first given.
    """
    name = name or replace
    require(name, "Give the corpus a --name, or name the one that it replaces with --replace.")
    assert name
    require(_NAME.fullmatch(name), f"{name!r} cannot name a corpus. Use up to 64 letters, digits, '_', '.' and '-'.")
    require(not (replace and into), "Give --replace or --into, not both: more training takes nothing out.")
    require(into or not replay, "--replay needs --into. A new expert leaves the earlier ones as they are.")
    bindings, folder = read_bindings(gin_files, gin_params), RunFolder.at(run)
    settings = recipe.kept(_inherited(folder, into).updated(bindings.changes), folder.manifest)
    cluster.join(settings.hardware.host_timeout)
    inputs = hosts.on_primary(lambda: preparing.checksums(run, corpus=corpus, questions=questions, general=general))
    fixed: dict[str, Any] = settings.experiment() | {"experts": None}
    if not settings.addressing.enabled:  # So that an addition that was begun in format 2 has the digest that it had.
        del fixed["addressing"], fixed["reading"], fixed["data"]["whole_code"]
    request = _Request(name, replace, into, replay, inputs, fixed)

    with writing(folder):
        hosts.on_primary(lambda: corpora.sweep(folder))
        manifest = folder.manifest
        held = [store for store in corpora.stores(folder, manifest) if name in store.names]
        if held and manifest.corpora[name].get("request") == request.digest and held[0].has_finished(_stages(manifest)):
            say(f"{name} has been added already.")
            return load(run, base=base, gin_files=gin_files, gin_params=gin_params)
        with hosts.together():
            continued = _checked(folder, manifest, request, settings)
            manifest = _with_pending(folder, manifest, request, restart)
            store, requests = (
                corpora.store_at(folder, str(manifest.additions)),
                preparing.read_general(general, settings.data.fields),
            )
            staying = (one for one in corpora.stores(folder, manifest) if replace not in one.names)
            readers = [one for one in staying if checkpoints.holds_reader(one.folder)]
            experiment = Experiment.check(
                out=store.folder.root,
                settings=settings.updated({"reading": {"enabled": False}}) if readers else settings,
                base=stored_base(folder, base),
                corpus=corpus,
                questions=questions,
                general=general,
                stages=_stages(manifest),
            )
        hosts.on_primary(lambda: corpora.commit(folder, manifest))
        job = Job.start(experiment, requests, bindings.text)
        if readers:  # Each corpus keeps a copy, so that any of them can be forgotten.
            say("The run's reader is kept as it is, so questions teach only the finder, and there is no RL.")
            reader = jax.device_get(_memory(job, folder, readers[0]).reader)  # The new corpus may get another mesh.
            job = dataclasses.replace(job, reader=reader)
        if continued:
            job = _continuing(job, folder, continued, replay or job.settings.addressing.enabled is True)
        trained = job.run()

        gone = (*(continued.names if continued else ()), replace)
        others = [one for one in corpora.stores(folder, manifest) if one.names[0] not in gone]
        rows = _router_rows(trained, job, folder, others) if others and trained.memory.has_single_pass else None
        hosts.on_primary(lambda: _commit(folder, manifest, request, store, continued, rows))
        del job, trained  # Their copy of the weights makes room for the one that is returned.
    return load(run, base=base, gin_files=gin_files, gin_params=gin_params)


def _stages(manifest: Manifest) -> tuple[str, ...]:
    """A branch names only the stages that it ran itself."""
    return STAGES[: STAGES.index(manifest.stages[-1]) + 1]


def _inherited(folder: RunFolder, into: str | None) -> Settings:
    """A run's endpoints are not inherited, so a run from elsewhere cannot have the corpus sent anywhere."""
    manifest = folder.manifest
    settings, count = recipe.as_asked(manifest), 1
    if into:
        corpora.require_known(folder, manifest, into)
        count = corpora.store_at(folder, manifest.corpora[into]["experts"]).folder.manifest.settings["experts"]["count"]
    teacher = Teacher() if settings.teacher.endpoint else settings.teacher
    experts = dataclasses.replace(settings.experts, count=count)
    data = dataclasses.replace(settings.data, fields=None)
    return dataclasses.replace(settings, data=data, experts=experts, teacher=teacher, judge=None)


def _checked(folder: RunFolder, manifest: Manifest, request: _Request, settings: Settings) -> Store | None:
    """Refuses what cannot be done, and returns the experts that are to be trained further, if any."""
    stores, name = corpora.stores(folder, manifest), request.name
    require(
        stores[0].has_finished(_stages(manifest)) or request.replace in stores[0].names,
        f"{folder.root} has not finished training. Finish it with `ring train`.",
    )
    require(
        name not in manifest.corpora or name == request.replace,
        f"{folder.root} already has a corpus {name}. Choose another --name, or swap it with --replace {name}.",
    )
    resuming = manifest.pending and manifest.pending["request"] == request.digest
    if request.replace and not resuming:  # It may have been forgotten since.
        corpora.require_removable(folder, manifest, [request.replace])
    own = _inherited(folder, request.into).experts
    require(
        dataclasses.replace(settings.experts, count=settings.experts.count if request.into else 1) == own,
        "The Experts settings are fixed by the run. Only a new expert's Experts.count may be set.",
    )
    require("sft" in _stages(manifest), f"{folder.root} was trained without SFT. Add it with `ring train` first.")
    require(
        own.routed or request.into or request.replace,
        "A dense run has no router to choose a new expert. Train its one expert further, with --into.",
    )
    if bound := [f"{stage}.steps" for stage in ("CPT", "SFT") if getattr(settings, stage.lower()).steps is not None]:
        say(f"Steps are fixed by {' and '.join(bound)}. Bind them to None to have them follow this corpus's size.")
    return next((store for store in stores if request.into in store.names), None)


def _with_pending(folder: RunFolder, manifest: Manifest, request: _Request, restart: bool) -> Manifest:
    pending = manifest.pending
    if pending and pending["request"] == request.digest:
        return manifest
    if pending and not restart:
        require(
            not corpora.store_at(folder, str(manifest.additions)).folder.latest("cpt"),
            f"{folder.root} is in the middle of adding {pending['name']}, with other files or settings than these. "
            "Repeat that command to finish it, or drop its work with --restart.",
        )
    pending = {"name": request.name, "into": request.into, "request": request.digest}
    return dataclasses.replace(manifest, additions=manifest.additions + 1, pending=pending)


def _memory(job: Job, folder: RunFolder, store: Store) -> Memory:
    bare = load_decoder(job.experiment.base, job.settings.experts, job.placement.execution, untrained=False)
    [(_, memory)] = memories_of(folder, [store], bare, job.chat, job.placement.decode_batch)
    return memory


def _continuing(job: Job, folder: RunFolder, store: Store, replay: bool) -> Job:
    """An address recites nothing once its expert has changed, so an addressed memory is always replayed."""
    replayed, memory = [], _memory(job, folder, store)
    if replay and not job.experiment.folder.manifest_file.exists():  # Later, they are in the prepared data.
        say(f"Reciting {', '.join(store.names)}, to replay them.")
        units = rehearse(
            memory, _MOST_REPLAYED if memory.index is None else memory.shape.units, job.experiment.settings.seed
        )
        say(f"Replaying {len(units):,} of their {memory.shape.units:,} units.")
        if memory.index is not None and (lost := memory.shape.units - len(units)) > 0:
            warn(f"{lost:,} units are not recited word for word, and will be lost. Leave out --into to keep them.")
        replayed = [Document(f"(replayed {index})", unit.title, unit.content) for index, unit in enumerate(units)]
    return dataclasses.replace(job, continued=memory, replayed=replayed)


def _router_rows(trained: Ring, job: Job, folder: RunFolder, others: Sequence[Store]) -> np.ndarray:
    """What the earlier experts recite for this is never written to disk."""
    say("Fitting the new router row, against examples that the earlier experts write.")
    model = trained.memory.model
    memories = [one for _, one in memories_of(folder, others, model, job.chat, job.placement.decode_batch)]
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
        opening_tokens=max(earlier.shape.opening_tokens, trained.memory.shape.opening_tokens),
    )
    say(f"The shared router keeps {kept:.1%} of each corpus's own choices on those examples.")
    return rows


def _commit(
    folder: RunFolder,
    manifest: Manifest,
    request: _Request,
    store: Store,
    continued: Store | None,
    rows: np.ndarray | None,
) -> None:
    [entry], data = store.folder.manifest.corpora.values(), Prepared(store.folder.prepared)
    documents = entry["counts"]["documents"] - data.report["provenance"].get("replayed", 0)
    catalog = data.catalog.keeping(np.arange(len(data.documents)) < documents)
    catalog.save(corpora.catalog_file(folder, store.key))
    store.save_rows(rows)
    units = len(catalog.unit_fingerprints)
    entry |= {"counts": entry["counts"] | {"documents": documents, "units": units}}
    entry |= {"shape": entry["shape"] | {"units": units}, "added": today(), "request": request.digest}
    held = {name: corpus for name, corpus in manifest.corpora.items() if name != request.replace}
    held[request.name] = entry | {"catalog": store.key}
    for name in (request.name, *(continued.names if continued else ())):
        held[name] = held[name] | {"experts": store.key}
    corpora.commit(folder, dataclasses.replace(manifest, corpora=held, pending=None))
