"""Carries out an experiment: prepares its data, sizes a model for it, and builds its stages."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from ring_jax.config import defaults, recipe
from ring_jax.config.settings import Settings
from ring_jax.console import say
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.key_table import KeyTable
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.evaluation import evaluate
from ring_jax.jobs import forecast, recording
from ring_jax.jobs.experiment import Experiment
from ring_jax.jobs.preparing import Carried
from ring_jax.jobs.writing import writing
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.index import table_of, zeros_for
from ring_jax.model.merging import experts_of
from ring_jax.model.weights import load_decoder
from ring_jax.placement.devices import Placement
from ring_jax.placement.room import require_room
from ring_jax.placement.startup import start
from ring_jax.platform import hosts
from ring_jax.platform.sharding import batch_shards
from ring_jax.priming.making import Primers
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.primer import Primer
from ring_jax.scoring.judges import Judge, match_judge
from ring_jax.search.memory import Memory
from ring_jax.training.embedder import Encoder
from ring_jax.training.head_stages import HeadStages
from ring_jax.training.keys import embedder_for, key_table
from ring_jax.training.resuming import Remainder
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
        primer = self._primer(prepared) if directory is not None else None
        self._start_heads(primer, len(prepared.units))
        filled = self._filled(streams)
        recording.inherit(experiment, model)
        self._forecast(streams, filled)
        builders, begin = self._builders(streams, filled, primer), functools.partial(self._begin, streams, primer)
        Remainder(
            folder, model, {name: builders[name] for name in experiment.stages}, begin, filled.checkpointing
        ).train()
        table = self._table(prepared, primer) if primer else None
        if table and model.key_shifts is not None:
            table = table.shifted(hosts.to_numpy(model.key_shifts[...]))
        catalogs, heads = Catalogs({MAIN: prepared.catalog}), (table, primer, model.encoder, model.adapter)
        memory = Memory(
            model.bare(), chat, catalogs, shape, self.placement.decode_batch, model.index, directory, None, *heads
        )
        return Ring(
            folder, folder.manifest, folder.finished_stages()[-1], filled, (memory,), (MAIN,) * model.experts.count
        )

    def _primer(self, data: Prepared) -> Primer:
        """A run keeps a copy of the one that it starts from."""
        experiment, folder = self.experiment, self.experiment.folder
        if hosts.on_primary(lambda: folder.manifest_file.exists() and Primer.exists(folder.primer)):
            return Primer.load(folder.primer)
        work = folder.root / "priming" if jax.process_count() > 1 else None  # Hosts share no cache.
        primers = Primers(experiment.base, self.model, self.chat, self.settings)
        primer = primers.for_a_run(embedder_for(self.settings.addressing, data.units), experiment.primer, work)
        hosts.on_primary(lambda: primer.save(folder.primer))
        return primer

    def _start_heads(self, primer: Primer | None, units: int) -> None:
        model = self.model
        model.adapter, model.encoder = (primer.adapter(model), primer.encoder(model)) if primer else (None, None)
        if model.encoder is not None:
            like = table_of(units, model.encoder.token_vectors.shape[1], model.execution.mesh)
            model.key_shifts = nnx.Param(zeros_for(like))

    def _embedder(self, primer: Primer) -> Encoder | None:
        return Encoder.load(primer.embedder, self.placement.execution.mesh) if primer.embedder else None

    def _table(self, data: Prepared, primer: Primer) -> KeyTable:
        """It is made once CPT has finished, so that the first step does not wait for it."""
        folder, parent = self.experiment.folder, self.experiment.parent
        if not hosts.on_primary(folder.keys_file.exists):
            inherits = parent and "sft" in parent.inherited and parent.folder.keys_file.exists()
            table = (
                KeyTable.load(parent.folder.keys_file)
                if parent and inherits
                else key_table(data.units, self._embedder(primer))
            )
            hosts.on_primary(lambda: table.save(folder.keys_file))
        hosts.on_primary(lambda: corpora.summed(folder, folder.manifest).write(folder.manifest_file))
        return KeyTable.load(folder.keys_file)

    def _filled(self, streams: Streams) -> Settings:
        """The first launch fills the settings in, and every later one reads them."""
        arch, execution, size = self.model.arch, self.placement.execution, defaults.CorpusSize.of(streams)
        up = experts_of(self.model).memory_up[...]
        weight_size = float(jnp.sqrt(jnp.mean(up**2))) if self.settings.addressing.alone else None

        def fill() -> Settings:
            shaped = defaults.with_shapes(
                self.settings, arch, size, batch_shards(execution.mesh), execution.attention, weight_size
            )
            shaped = shaped if self.model.adapter else shaped.updated({"reading": {"questions": 0}})
            return defaults.with_steps(shaped, streams, self.requests)

        stored = Settings.from_stored(
            hosts.on_primary(lambda: recording.record(self.experiment, streams, fill, self.gin_text))
        )
        return dataclasses.replace(
            self.settings,
            cpt=stored.cpt,
            sft=stored.sft,
            rl=stored.rl,
            addressing=stored.addressing,
            reading=stored.reading,
        )

    def _forecast(self, streams: Streams, settings: Settings) -> None:
        folder, model = self.experiment.folder, self.model
        progress = {name: folder.progress(name) for name in self.experiment.stages}
        done = {name: so_far["step"] for name, so_far in progress.items() if not so_far["finished"]}
        cache = settings.hardware.cache_tokens(model)
        if left := forecast.seconds_left(settings, model.arch, streams, model.execution, cache, done):
            parts = ", ".join(f"{name.upper()} {forecast.in_words(seconds)}" for name, seconds in left.items())
            say(f"This should take about {forecast.in_words(sum(left.values()))} ({parts}).")

    def _begin(self, streams: Streams, primer: Primer | None) -> None:
        model = self.model
        self._start_heads(primer, len(streams.data.units))
        if self.continued and self.continued.model.experts.count == model.experts.count:  # Or it has outgrown them.
            model.upper.experts = jax.tree.map(jnp.copy, experts_of(self.continued.model))
        if model.index is not None:
            model.index.addresses.set_raw_value(zeros_for(model.index.addresses.get_value()))

    def _builders(self, streams: Streams, settings: Settings, primer: Primer | None) -> dict[str, Callable[[], Stage]]:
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
        given = streams, settings.sft, settings.rl, settings.addressing, settings.reading, self.judge
        heads = HeadStages(*given, model.adapter is not None)
        assert primer is not None
        table = functools.partial(self._table, streams.data, primer)
        return {
            "cpt": lambda: build.cpt(settings.cpt),
            "sft": lambda: heads.sft(table(), self._embedder(primer)),
            "rl": lambda: heads.rl(table()),
        }
