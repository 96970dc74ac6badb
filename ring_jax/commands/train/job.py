"""Carries out an experiment: prepares its data, sizes a model for it, and builds its stages."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from ring_jax import recipes
from ring_jax.answering.memory import Memory
from ring_jax.commands.train import forecast, recording
from ring_jax.commands.train.experiment import Experiment
from ring_jax.console import say
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.catalogs import MAIN, Catalogs
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.streams import Streams
from ring_jax.evaluation.judges import Judge, match_judge, model_judge
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import experts_of
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.parallel import hosts
from ring_jax.parallel.devices import Placement
from ring_jax.parallel.room import require_room
from ring_jax.recipes import recipe_of, sizes
from ring_jax.recipes.protocol import Stages, Work
from ring_jax.ring import Ring
from ring_jax.run.manifest import STAGES
from ring_jax.run.writing import writing
from ring_jax.settings import Settings
from ring_jax.training.activations import cache_tokens
from ring_jax.training.preparing import Carried
from ring_jax.training.resuming import StageRunner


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
    """In erasing, the directory of the run that the new ones will join. They must recite among its tokens."""

    @classmethod
    def start(cls, experiment: Experiment, requests: Sequence[Instruction], gin_text: str) -> Self:
        with hosts.together():
            chat = Chat(experiment.base)
            judge = model_judge(experiment.settings, experiment.folder.logs / "judge") or match_judge
        if marker := chat.template.unlearned:
            say(
                f"{experiment.base.name} does not stop at its template's {marker}, so it is taken for a model that was "
                "not trained to chat, and asked in plain text. If it was, add that token to eos_token_id in its "
                "generation_config.json."
            )
        settings = recipes.resolved(experiment.settings)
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
            experts = Settings.from_dict(experiment.folder.manifest.settings).experts
        elif experiment.parent:
            experts = Settings.from_dict(experiment.parent.folder.manifest.settings).experts
        else:
            experts = recipe_of(self.settings).experts_for(self.settings, arch, sizes.corpus_tokens(prepared))
        if experts == self.settings.experts:
            return self
        settings = dataclasses.replace(self.settings, experts=experts)
        return dataclasses.replace(self, settings=settings, placement=start(settings, arch))

    def _run(self, prepared: Prepared) -> Ring:
        experiment, model, chat, asked = self.experiment, self.model, self.chat, self.settings
        folder, parent, recipe = experiment.folder, experiment.parent, recipe_of(asked)
        say(f"Training {experiment.base.name} on {self.placement}.")
        directory = recording.directory(experiment, asked, prepared, chat, self.beside)
        shape = recording.unit_shape(folder, lambda: recipe.unit_shape(prepared, chat, directory))
        streams = Streams(prepared, chat, shape, asked.experts.count, asked.seed, directory)
        keyed_as = parent.folder if parent and "sft" in parent.inherited else None
        more = self.requests, experiment.primer, keyed_as, self.continued is not None
        stages = recipe.stages(Work(folder, experiment.base, model, self.placement, streams, asked, self.judge, *more))
        filled = self._filled(streams, stages)
        recording.inherit(experiment, model)
        self._forecast(streams, filled)

        def begin() -> None:
            if self.continued and self.continued.model.experts.count == model.experts.count:  # Or it has outgrown them.
                model.upper.experts = jax.tree.map(jnp.copy, experts_of(self.continued.model))
            stages.begin()

        builders = {name: build for name, build in stages.builders(filled).items() if name in experiment.stages}
        StageRunner(folder, model, builders, begin, filled.checkpointing).train()
        catalogs = Catalogs({MAIN: prepared.catalog})
        memory = Memory(model.bare(), chat, catalogs, shape, self.placement.decode_batch, **stages.trained())
        return Ring(
            folder, folder.manifest, folder.finished_stages()[-1], filled, (memory,), (MAIN,) * model.experts.count
        )

    def _filled(self, streams: Streams, stages: Stages) -> Settings:
        """The first launch fills the settings in, and every later one reads them."""
        recipe, adjusted = recipe_of(self.settings), stages.adjusted(self.settings)

        def fill() -> Settings:
            shaped = recipe.with_shapes(
                adjusted, self.model.arch, sizes.CorpusSize.of(streams), self.placement.execution
            )
            return recipe.with_steps(shaped, streams, self.requests)

        stored = hosts.on_primary(lambda: recording.record(self.experiment, streams, fill, self.gin_text))
        return self.settings.updated({name: stored[name] for name in (*STAGES, "addressing", "reading")})

    def _forecast(self, streams: Streams, settings: Settings) -> None:
        folder, model = self.experiment.folder, self.model
        progress = {name: folder.progress(name) for name in self.experiment.stages}
        done = {name: so_far["step"] for name, so_far in progress.items() if not so_far["finished"]}
        cache = cache_tokens(settings.hardware, model)
        if left := forecast.seconds_left(settings, model.arch, streams, model.execution, cache, done):
            parts = ", ".join(f"{name.upper()} {forecast.in_words(seconds)}" for name, seconds in left.items())
            say(f"This should take about {forecast.in_words(sum(left.values()))} ({parts}).")
