"""Carries out an experiment: prepares its data, sizes a model for it, and builds its stages."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp

from ring_jax.config import defaults, recipe
from ring_jax.config.settings import Settings
from ring_jax.console import say
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.evaluation import evaluate
from ring_jax.jobs import forecast, recording
from ring_jax.jobs.experiment import Experiment
from ring_jax.jobs.preparing import Carried
from ring_jax.jobs.resuming import Remainder
from ring_jax.jobs.writing import writing
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.merging import experts_of
from ring_jax.model.reader import Reader
from ring_jax.model.weights import load_decoder
from ring_jax.placement.devices import Placement
from ring_jax.placement.room import require_room
from ring_jax.placement.startup import start
from ring_jax.platform import hosts
from ring_jax.platform.sharding import batch_shards, everywhere
from ring_jax.ring import Ring
from ring_jax.scoring.judges import Judge, match_judge
from ring_jax.search.memory import Memory
from ring_jax.training.finder import start_index
from ring_jax.training.head_stages import HeadStages
from ring_jax.training.stages import Stages
from ring_jax.training.step import Stage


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
    carried: Carried = Carried()
    reader: Reader | None = None
    """One to keep a copy of, if none is trained."""
    beside: Directory | None = None
    """That of the units which these are to join, and among whose tokens they must be recited."""

    @classmethod
    def start(cls, experiment: Experiment, requests: Sequence[Instruction], gin_text: str) -> Self:
        with hosts.together():
            chat = Chat(experiment.base)
            judge = evaluate.model_judge(experiment.settings, experiment.folder.logs / "judge") or match_judge
        if marker := chat.template.unlearned:
            say(
                f"{experiment.base.name} does not stop at its template's {marker}, so it is taken for a model that was "
                "not trained to chat, and asked in plain text. If it was, add that token to eos_token_id in its "
                "generation_config.json."
            )
        settings = recipe.resolved(experiment.settings)
        if not settings.addressing.enabled and experiment.settings.addressing.enabled is None:
            bound = ", ".join(recipe.bound_for_the_paper(experiment.settings)[:3])
            say(f"Using the paper's recipe, which is far slower than the default, because of {bound}.")
        require_room(settings, experiment.base.architecture, training=True)
        return cls(experiment, requests, gin_text, chat, judge, start(settings, experiment.base.architecture), settings)

    @functools.cached_property
    def model(self) -> Decoder:
        return load_decoder(self.experiment.base, self.settings.experts, self.placement.execution)

    def run(self) -> Ring:
        with writing(self.experiment.folder):
            prepared = recording.prepared_data(self.experiment, self.carried)
            return self._sized_for(prepared)._run(prepared)

    def _sized_for(self, prepared: Prepared) -> Self:
        """With the experts that the corpus needs, and a mesh for them. Those that were trained before are kept."""
        experiment, arch = self.experiment, self.experiment.base.architecture
        if experiment.folder.manifest_file.exists():
            experts = Settings.from_stored(experiment.folder.manifest.settings).experts
        elif experiment.parent:
            experts = Settings.from_stored(experiment.parent.folder.manifest.settings).experts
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
        shape = UnitShape(**hosts.on_primary(lambda: vars(recording.unit_shape(folder, chat, prepared, asked))))
        directory = recording.directory(experiment, asked, prepared, chat, self.beside)
        streams = Streams(prepared, chat, shape, asked.experts.count, asked.seed, directory)
        if directory is not None:
            model.index = directory.index(model.arch, model.execution.mesh)
        filled = self._filled(streams)
        recording.inherit(experiment, model)
        self._forecast(streams, filled)
        builders, begin = self._builders(streams, filled), functools.partial(self._begin, streams)
        Remainder(
            folder, model, {name: builders[name] for name in experiment.stages}, begin, filled.checkpointing
        ).train()
        index, reader = model.detach_heads()
        catalogs = Catalogs({MAIN: prepared.catalog})
        memory = Memory(model, chat, catalogs, shape, self.placement.decode_batch, index, directory, reader=reader)
        return Ring(
            folder, folder.manifest, folder.finished_stages()[-1], filled, (memory,), (MAIN,) * model.experts.count
        )

    def _filled(self, streams: Streams) -> Settings:
        """The first launch fills the settings in, and every later one reads them."""
        arch, execution, size = self.model.arch, self.placement.execution, defaults.CorpusSize.of(streams)
        up = experts_of(self.model).memory_up[...]
        weight_size = float(jnp.sqrt(jnp.mean(up**2))) if self.settings.addressing.alone else None

        def fill() -> Settings:
            shaped = defaults.with_shapes(
                self.settings, arch, size, batch_shards(execution.mesh), execution.attention, weight_size
            )
            return defaults.with_steps(shaped, streams, self.requests)

        stored = Settings.from_stored(
            hosts.on_primary(lambda: recording.record(self.experiment, streams, fill, self.gin_text))
        )
        return dataclasses.replace(
            self.settings, cpt=stored.cpt, sft=stored.sft, rl=stored.rl, addressing=stored.addressing
        )

    def _forecast(self, streams: Streams, settings: Settings) -> None:
        folder, model = self.experiment.folder, self.model
        progress = {name: folder.progress(name) for name in self.experiment.stages}
        done = {name: so_far["step"] for name, so_far in progress.items() if not so_far["finished"]}
        cache = settings.hardware.cache_tokens(model)
        if left := forecast.seconds_left(settings, model.arch, streams, model.execution, cache, done):
            parts = ", ".join(f"{name.upper()} {forecast.in_words(seconds)}" for name, seconds in left.items())
            say(f"This should take about {forecast.in_words(sum(left.values()))} ({parts}).")

    def _begin(self, streams: Streams) -> None:
        model = self.model
        model.reader = None
        if self.continued and self.continued.model.experts.count == model.experts.count:  # Or it has outgrown them.
            model.upper.experts = jax.tree.map(jnp.copy, experts_of(self.continued.model))
        if model.index is not None:
            start_index(model.index, streams.data.units, compact=self.settings.addressing.compact)

    def _builders(self, streams: Streams, settings: Settings) -> dict[str, Callable[[], Stage]]:
        folder, model, placement = self.experiment.folder, self.model, self.placement
        sizes = placement.device_tokens, placement.decode_batch, settings.hardware.cache_tokens(model)
        recites = self.continued and "search_gate" not in settings.cpt.trains
        routing = Routing.RECITE if recites else Routing.KNOWLEDGE
        workers = settings.hardware.input_workers
        build = Stages(streams, placement.execution.mesh, *sizes, routing, settings.addressing, workers)
        if not settings.addressing.alone:
            general = functools.partial(recording.answered, folder, self.requests, model, streams, settings, placement)
            return {
                "cpt": lambda: build.cpt(settings.cpt),
                "sft": lambda: build.sft(settings.sft, general()),
                "rl": lambda: build.rl(settings.rl, self.judge),
            }
        reading = dataclasses.replace(settings.reading, enabled=settings.trains_reader)
        given = streams, self.requests, settings.sft, settings.rl, settings.addressing, reading
        heads = HeadStages(*given, has_reader=reading.enabled or self.reader is not None, workers=workers)

        def sft() -> Stage:
            mesh = model.execution.mesh
            fresh = Reader(model.arch, mesh).started(settings.seed) if reading.enabled else None
            model.reader = fresh or everywhere(self.reader, mesh)
            return heads.sft()

        return {"cpt": lambda: build.cpt(settings.cpt), "sft": sft, "rl": heads.rl}
