"""Carries out an experiment: prepares its data, records it, and trains the stages that are left."""

import contextlib
import dataclasses
import functools
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from ring_jax import hosts
from ring_jax.console import doing, say
from ring_jax.corpus.catalogs import MAIN, Catalogs
from ring_jax.corpus.prepared import Prepared
from ring_jax.corpus.records import Document, Instruction
from ring_jax.corpus.store import Records, is_written, write_records
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.errors import Damaged, require
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.merging import experts_of
from ring_jax.model.weights import load_decoder
from ring_jax.run import checkpoints, lease
from ring_jax.run.checkpoints import CheckpointWriter, Held, restore_learned
from ring_jax.run.folder import RunFolder, record
from ring_jax.run.manifest import STAGES, Manifest, today
from ring_jax.scoring.judges import Judge, match_judge
from ring_jax.search.memory import Memory
from ring_jax.sharding import batch_shards
from ring_jax.training.finder import start_index
from ring_jax.training.loop import run_stage
from ring_jax.training.stages import Stages
from ring_jax.workflows import defaults, evaluating, forecast, preparing, recipe
from ring_jax.workflows.experiment import Experiment
from ring_jax.workflows.hardware import Placement
from ring_jax.workflows.interrupts import Interrupted, saving_on_signals
from ring_jax.workflows.loading import Ring
from ring_jax.workflows.settings import Settings
from ring_jax.workflows.starting import start


@dataclasses.dataclass(frozen=True)
class Job:
    """An experiment, with its model on the devices."""

    experiment: Experiment
    requests: Sequence[Instruction]
    gin_text: str
    chat: Chat
    judge: Judge
    placement: Placement
    settings: Settings
    """The experiment's, with its recipe resolved."""
    continued: Memory | None = None
    """A memory whose experts are to be trained further."""
    replayed: Sequence[Document] = ()

    @classmethod
    def start(cls, experiment: Experiment, requests: Sequence[Instruction], gin_text: str) -> Self:
        with hosts.together():
            chat = Chat(experiment.base)
            judge = evaluating.model_judge(experiment.settings, experiment.folder.logs / "judge") or match_judge
        settings = recipe.resolved(experiment.settings)
        if not settings.addressing.enabled and experiment.settings.addressing.enabled is None:
            bound = ", ".join(recipe.bound_for_the_paper(experiment.settings)[:3])
            say(f"Using the paper's recipe, which is far slower than the default, because of {bound}.")
        return cls(experiment, requests, gin_text, chat, judge, start(settings, experiment.base.architecture), settings)

    @functools.cached_property
    def model(self) -> Decoder:
        doing("loading the base model")
        return load_decoder(self.experiment.base, self.settings.experts, self.placement.execution)

    def run(self) -> Ring:
        with writing(self.experiment.folder):
            doing("preparing the corpus")
            prepared = _prepared_data(self.experiment, self.replayed)
            return self._sized_for(prepared)._run(prepared)

    def _sized_for(self, prepared: Prepared) -> Self:
        """With the experts that the corpus needs, and a mesh for them. Those that were trained before are kept."""
        experiment, arch = self.experiment, self.experiment.base.architecture
        earlier = (
            experiment.folder
            if experiment.folder.manifest_file.exists()
            else experiment.parent and experiment.parent.folder
        )
        if earlier:
            experts = Settings.from_stored(earlier.manifest.settings).experts
        elif self.continued:
            experts = self.continued.model.experts
        else:
            experts = recipe.experts_for(self.settings, arch, defaults.corpus_tokens(prepared))
        if experts == self.settings.experts:
            return self
        settings = dataclasses.replace(self.settings, experts=experts)
        return dataclasses.replace(self, settings=settings, placement=start(settings, arch))

    def _run(self, prepared: Prepared) -> Ring:
        experiment, model, chat, asked = self.experiment, self.model, self.chat, self.settings
        folder = experiment.folder
        say(f"Training {experiment.base.name} on {self.placement}.")
        doing("measuring the units")
        shape = UnitShape(**hosts.on_primary(lambda: vars(_unit_shape(folder, chat, prepared, asked))))
        streams = Streams(prepared, chat, shape, asked.experts.count, asked.seed, self._directory(prepared))
        if streams.directory is not None:
            model.index = streams.directory.index(model.arch, model.execution.mesh)
        size = float(jnp.sqrt(jnp.mean(experts_of(model).memory_up[...] ** 2))) if asked.addressing.alone else None
        filled = Settings.from_stored(hosts.on_primary(lambda: _record(self, streams, size)))
        filled = dataclasses.replace(asked, cpt=filled.cpt, sft=filled.sft, rl=filled.rl, addressing=filled.addressing)
        _inherit(experiment, model)
        self._forecast(streams, filled)
        while True:
            try:
                self._train_the_rest(streams, filled)
                break
            except Damaged as damaged:
                hosts.exchange(None)  # Every host must have seen it before it is moved.
                hosts.on_primary(functools.partial(checkpoints.set_aside, folder, damaged))
        finished = folder.finished_stages()
        hosts.on_primary(lambda: checkpoints.drop_spares(folder, finished))
        index, model.index = model.index, None
        catalogs = Catalogs({MAIN: prepared.catalog})
        memory = Memory(model, chat, catalogs, shape, self.placement.decode_batch, index, streams.directory)
        return Ring(folder, finished[-1], filled, (memory,), (MAIN,) * model.experts.count)

    def _directory(self, prepared: Prepared) -> Directory | None:
        """It is planned once, and stored, since the addresses mean nothing without it."""
        folder, parent, addressing = self.experiment.folder, self.experiment.parent, self.settings.addressing
        if not addressing.enabled:
            return None

        def plan() -> None:
            if parent:
                Directory.load(parent.folder.directory_file).save(folder.directory_file)
            else:
                sizes = self.settings.experts.count, addressing.piece_tokens
                Directory.plan(prepared, self.chat, *sizes, single_pass=not addressing.alone).save(
                    folder.directory_file
                )

        hosts.on_primary(lambda: None if folder.manifest_file.exists() else plan())
        return Directory.load(folder.directory_file)

    def _forecast(self, streams: Streams, settings: Settings) -> None:
        folder, model = self.experiment.folder, self.model
        progress = {name: folder.progress(name) for name in self.experiment.stages}
        done = {name: so_far["step"] for name, so_far in progress.items() if not so_far["finished"]}
        cache = settings.hardware.cache_tokens(model)
        if left := forecast.seconds_left(settings, model.arch, streams, model.execution, cache, done):
            parts = ", ".join(f"{name.upper()} {forecast.in_words(seconds)}" for name, seconds in left.items())
            say(f"This should take about {forecast.in_words(sum(left.values()))} ({parts}).")

    def _train_the_rest(self, streams: Streams, settings: Settings) -> None:
        folder = self.experiment.folder
        for name in STAGES:
            for newest in folder.written(name)[:1]:
                record(newest)  # Or a damaged one would be passed over in silence.
        finished = folder.finished_stages()
        rest = [name for name in self.experiment.stages if name not in finished]
        if finished:
            say(f"Already finished: {', '.join(finished).upper()}.")
        if not (rest and folder.latest(rest[0])):  # Or the stage resumes from its own checkpoint.
            if finished:
                restore_learned(folder.newest_checkpoint, self.model)
            else:
                self._begin(streams)
        for name in rest:
            self._train(name, streams, settings)
            hosts.on_primary(functools.partial(checkpoints.drop_spares, folder, STAGES[: STAGES.index(name)]))

    def _begin(self, streams: Streams) -> None:
        model = self.model
        if self.continued:
            model.upper.experts = jax.tree.map(jnp.copy, experts_of(self.continued.model))
        if model.index is not None:
            doing("fitting the finder")
            start_index(model.index, streams.data.units, compact=self.settings.addressing.compact)

    def _train(self, name: str, streams: Streams, settings: Settings) -> None:
        folder, model, placement, started = self.experiment.folder, self.model, self.placement, time.monotonic()
        sizes = placement.device_tokens, placement.decode_batch, settings.hardware.cache_tokens(model)
        recites = self.continued and "search_gate" not in settings.cpt.trains
        routing = Routing.RECITE if recites else Routing.KNOWLEDGE
        build = Stages(streams, placement.execution.mesh, *sizes, routing, settings.addressing)
        stage = {
            "cpt": lambda: build.cpt(settings.cpt),
            "sft": lambda: build.sft(
                settings.sft, _answered(folder, self.requests, model, streams, settings, placement)
            ),
            "rl": lambda: build.rl(settings.rl, self.judge),
        }[name]()
        with saving_on_signals() as (stop, received):  # Outside a stage there is nothing to save.
            done = run_stage(model, stage, folder, settings.checkpointing, stop)
        if not done or any(hosts.exchange(stop.is_set())):
            say(f"Stopped in {name.upper()}, and saved. Run the same command to resume.")
            raise KeyboardInterrupt if signal.SIGINT in received else Interrupted(0)
        if stage.steps or not settings.addressing.alone:
            say(f"{name.upper()} finished in {(time.monotonic() - started) / 60:.1f} minutes.")


@contextlib.contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    """The primary host holds the lease for them all."""
    with contextlib.ExitStack() as stack:
        hosts.on_primary(lambda: stack.enter_context(lease.writing(folder.lease_file)))
        with hosts.together():
            require(
                folder.lease_file.exists(), f"{folder.root} is not shared by the hosts. Give a gs:// path as --out."
            )
        yield


def _prepared_data(experiment: Experiment, replayed: Sequence[Document]) -> Prepared:
    folder = experiment.folder

    def make() -> None:
        # Data with no manifest is from a launch that died early, perhaps with other inputs.
        if not (folder.manifest_file.exists() and (folder.data / "report.json").exists()):
            assert experiment.corpus is not None
            preparing.prepare(
                experiment.corpus,
                folder.data,
                questions=experiment.questions,
                base=experiment.base,
                settings=experiment.settings,
                replayed=replayed,
            )

    if not experiment.data:
        hosts.on_primary(make)
    data = Prepared(experiment.data or folder.data)
    say(data.summary())
    return data


def _unit_shape(folder: RunFolder, chat: Chat, data: Prepared, settings: Settings) -> UnitShape:
    if folder.manifest_file.exists():
        return folder.unit_shape
    return UnitShape.measure(chat, data.units, by_openings=not settings.addressing.enabled)


def _record(job: Job, streams: Streams, weight_size: float | None) -> dict:
    """Writes the manifest, which fixes the experiment, and returns the filled-in settings."""
    experiment, execution = job.experiment, job.placement.execution
    folder, data, base, parent = experiment.folder, streams.data, experiment.base, experiment.parent
    place_of_data = str(experiment.data) if experiment.data else None
    if folder.manifest_file.exists():
        require(
            folder.manifest.corpora[MAIN]["checksum"] == data.report["checksum"],
            f"The data in {data.folder} is not what {folder.root} was trained on. Restore it, or choose another --out.",
        )
        stages = [name for name in STAGES if name in (*folder.manifest.stages, *experiment.stages)]
        manifest = dataclasses.replace(folder.manifest, stages=stages, data=place_of_data)
    else:
        size, shards = defaults.CorpusSize.of(streams), batch_shards(execution.mesh)
        settings = defaults.with_shapes(job.settings, base.architecture, size, shards, execution.attention, weight_size)
        filled = defaults.with_steps(settings, streams, job.requests).to_dict()
        if parent:
            require(
                parent.folder.catalog.unit_fingerprints.tobytes() == data.catalog.unit_fingerprints.tobytes(),
                f"{parent.folder.root} memorised other units than these. Branch with its corpus and DataSettings.",
            )
            filled |= {name: parent.folder.manifest.settings[name] for name in parent.inherited}
            filled["addressing"]["repair_steps"] = (
                Settings.from_stored(parent.folder.manifest.settings).addressing.repair_steps or 0
            )
        corpus = {"checksum": data.report["checksum"], "counts": data.report["counts"], "shape": vars(streams.shape)}
        manifest = Manifest(
            base={"name": base.name, "revision": base.revision, "checksum": base.checksum},
            inputs=experiment.inputs,
            asked=experiment.settings.to_dict(),
            settings=filled,
            corpora={MAIN: corpus | {"added": today(), "experts": MAIN, "catalog": MAIN}},
            data=place_of_data,
            stages=list(experiment.stages),
        )
        data.catalog.save(folder.catalog_file)
        (folder.root / "config.gin").write_text(job.gin_text)
    manifest.write(folder.manifest_file)
    say(
        "Steps: "
        + ", ".join(f"{name.upper()} {manifest.settings[name]['steps']:,}" for name in experiment.stages)
        + "."
    )
    return manifest.settings


def _inherit(experiment: Experiment, model: Decoder) -> None:
    """Copies the parent's stages, so that the branch stands alone."""
    parent, folder = experiment.parent, experiment.folder
    finished = folder.finished_stages()
    for name in parent.inherited if parent else ():
        if parent and name not in finished:
            restore_learned(checkpoint := parent.folder.last_checkpoint(name), model)
            with contextlib.closing(CheckpointWriter(folder.checkpoints(name), Held.by(checkpoint))) as writer:
                writer.save(model, parent.folder.progress(name))


def _answered(
    folder: RunFolder,
    requests: Sequence[Instruction],
    model: Decoder,
    streams: Streams,
    settings: Settings,
    placement: Placement,
) -> Sequence[Instruction]:
    """General requests with their responses. They are stored, so that a resumed run trains on the same ones."""
    store = folder.data / "general"
    if not settings.sft.steps or settings.addressing.alone:
        return requests
    if not hosts.on_primary(lambda: is_written(store)):
        used = defaults.general_in_use(settings, streams, requests)
        answered = preparing.with_responses(
            used, model, streams.chat, settings.sft.general_tokens, 2 * placement.decode_batch, settings.sft.length or 0
        )
        hosts.on_primary(lambda: write_records(store, answered))
    return Records(store, Instruction)
