"""Teaches the single pass to a new run, from what another run holds.

Nothing that was learned can be kept: an addressed memory recites only from its addresses, which no stock class has.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from etils import epath

from ring_jax import recipes
from ring_jax.answering.memory import Memory
from ring_jax.answering.rehearsal import rehearse
from ring_jax.commands.editing import replay
from ring_jax.commands.train import forecast
from ring_jax.commands.train.experiment import Experiment
from ring_jax.commands.train.job import Job
from ring_jax.corpus.records import Instruction, Question, Unit
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.files.new_folder import is_empty
from ring_jax.files.scratch import scratch_folder
from ring_jax.model.base import Base
from ring_jax.recipes import sizes
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES, differences
from ring_jax.settings import Settings
from ring_jax.settings.bindings import Bindings, configure
from ring_jax.training import preparing

RECIPE = "runs/export.gin"


@dataclasses.dataclass(frozen=True)
class Teaching:
    """It holds no model, so the run that it came from can make room for the new one."""

    experiment: Experiment
    carried: preparing.Carried
    requests: Sequence[Instruction]
    gin_text: str

    @classmethod
    def of(cls, ring: Ring, base: Base, out: epath.PathLike, bindings: Bindings) -> Self:
        """With every unit that the ring's memories hold and that has not been forgotten. It only reads."""
        settings, folder = Settings.from_dict(bindings.changes), RunFolder.at(out)
        recipes.check(settings)
        require(
            recipes.recipe_of(settings).HAS_SINGLE_PASS,
            "--teach trains the paper's recipe. Leave Settings.recipe alone.",
        )
        held = [
            (store, memory, [*map(memory.catalog.by_name.__getitem__, store.names)]) for store, memory in _parts(ring)
        ]
        marks = b"".join(catalog.unit_fingerprints.tobytes() for _, _, catalogs in held for catalog in catalogs)
        inputs = dict.fromkeys(("questions", "general", "from"))
        inputs["corpus"] = hashlib.sha256(base.checksum.encode() + marks).hexdigest()
        experiment = Experiment(folder, settings, base, None, None, None, None, STAGES, inputs)
        _require_new_or_the_same(experiment)
        units, questions = list[Unit](), list[Question]()
        for store, memory, catalogs in held:
            units += replay.remaining(store, catalogs, lambda: memory).values()  # noqa: B023
            questions += (dataclasses.replace(one, document=None) for one in replay.questions(store, catalogs))
        requests = replay.general(held[0][0]) or preparing.read_general(None)
        return cls(experiment, preparing.Carried(questions=questions, replayed=units), requests, bindings.text)

    def run(self) -> Ring:
        return dataclasses.replace(Job.start(self.experiment, self.requests, self.gin_text), carried=self.carried).run()


def _require_new_or_the_same(experiment: Experiment) -> None:
    folder = experiment.folder
    if not folder.manifest_file.exists():
        require(
            folder.lease_file.exists() or is_empty(folder.root),
            f"{folder.root} already holds something that is not a run. Give --teach a new or empty folder.",
        )
        return
    require(
        folder.manifest.inputs == experiment.inputs and folder.manifest.revisions + folder.manifest.additions == 0,
        f"{folder.root} was not taught the documents that this run now holds. Give --teach a new folder.",
    )
    first, now = Settings.from_dict(folder.manifest.asked), experiment.settings
    changed = differences(recipes.resolved(first).experiment(), recipes.resolved(now).experiment())
    message = f"{folder.root} was begun with other settings. Repeat those to resume it, or give --teach a new folder."
    require(not changed, "\n  ".join([message, *changed]))


def stores_of(ring: Ring) -> list[Store]:
    """Its run's, unless it has been narrowed to some of the experts."""
    stores = corpora.stores(ring.folder, ring.manifest)
    return [store for store in stores if ", ".join(store.names) in ring.expert_names] or stores


def _parts(ring: Ring) -> Iterator[tuple[Store, Memory]]:
    """Before training, one memory stands for every store."""
    return zip(stores_of(ring), itertools.cycle(ring.memories), strict=False)


def some_units(ring: Ring, count: int) -> list[Unit]:
    """About `count` units from all its corpora, at random. A run that came without its text recites them."""
    rng, units = np.random.default_rng(ring.settings.seed), []
    for store, memory in _parts(ring):
        share = -(-count * memory.shape.units // ring.library.shape.units)
        data = replay.prepared(store)
        drawn = map(data.units.__getitem__, rng.permutation(len(data.units))) if data else ()
        held = (unit for unit in drawn if memory.catalog.source(unit) is not None)
        units += [*itertools.islice(held, share)] or rehearse(memory, share, ring.settings.seed)
    return units


def seconds_to_teach(ring: Ring, base: Base, sample: Sequence[Unit]) -> float:
    """On these devices. A `sample` of the units stands for them all, as if it were passed over that much more often."""
    settings, chat, model = recipes.resolved(configure([RECIPE])), ring.library.chat, ring.library.base
    with scratch_folder() as folder:
        data = preparing.prepare(None, folder, base=base, carried=preparing.Carried(replayed=sample))
        times = ring.library.shape.units / len(data.units)
        streams = Streams(data, chat, UnitShape.measure(chat, data.units), 1, settings.seed)
        size = sizes.CorpusSize(
            round(times * sizes.corpus_tokens(data)), ring.library.shape.longest_block, len(chat.opening)
        )
        longer = {name: {"epochs": times * getattr(settings, name).epochs} for name in ("cpt", "sft")}
        execution = model.execution
        recipe = recipes.recipe_of(settings)
        settings = recipe.with_shapes(settings.updated(longer), model.arch, size, execution)
        settings = recipe.with_steps(settings, streams, preparing.read_general(None))
        return sum(
            forecast.seconds_left(settings, model.arch, streams, execution, 0, dict.fromkeys(STAGES, 0)).values()
        )
