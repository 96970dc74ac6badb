"""The default recipe's SFT and RL, as `Stage` values. They train the search and the answer adapter, and no expert."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array

from ring_jax.corpus.records import Unit
from ring_jax.data import searches
from ring_jax.data.key_table import KeyTable
from ring_jax.data.responses import Responses
from ring_jax.data.searches import Sought
from ring_jax.data.streams import Streams, shuffled
from ring_jax.data.trees import Trees
from ring_jax.evaluation.judges import Judge
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.weights import named
from ring_jax.run.checkpoints import Held
from ring_jax.settings.default_recipe import Addressing, Reading
from ring_jax.settings.training import RL, SFT
from ring_jax.training.answering import LessonBatches, Syllabus, answer_loss
from ring_jax.training.answering_rl import AnswerGSPO, AnswerRollouts
from ring_jax.training.embedder import Encoder
from ring_jax.training.losses import Metrics
from ring_jax.training.optimizer import by_name, make_optimizer, rounding_from
from ring_jax.training.searching import SearchBatches, Searches, search_loss
from ring_jax.training.step import Objective, Stage, Table

ADAPTER = Held(("adapter",))
_KEY_RATE = 0.02
"""For each question in a batch."""
_KEY_SPEED = 100
"""In RL, of the keys' rate to the adapter's. They take plain gradients, which are far smaller than Adam's steps."""
SEARCH = ("gates", "key_shifts")
_PASSES_OVER_QUESTIONS, _MORE_FOR_A_SMALL_CORPUS, _FEW_SCRAPS = 3, 4, 2048


class Supervision(struct.PyTreeNode):
    """A batch for the search and one for the adapter, each for as long as that trains."""

    searches: Searches | None
    trees: Trees | None

    @property
    def _parts(self) -> list[Searches | Trees]:
        return [part for part in (self.searches, self.trees) if part is not None]

    @property
    def weights(self) -> Array:
        return self._parts[0].weights

    @property
    def size(self) -> Array:
        return jnp.stack([part.size for part in self._parts]).sum()

    def normalised(self) -> Self:
        return type(self)(self.searches and self.searches.normalised(), self.trees and self.trees.normalised())


def _renumbered(batch: Any, units: int) -> tuple[Array | None, Any]:
    if batch.searches is None:
        return None, batch
    keys = batch.searches.keys
    rows = jnp.arange(keys.rows.size).reshape(keys.rows.shape)
    return keys.rows.ravel(), batch.replace(searches=batch.searches.replace(keys=keys.replace(rows=rows)))


def _supervised_loss(model: Decoder, batch: Supervision, routing: Routing) -> tuple[Array, Metrics]:
    finding, metrics = (jnp.zeros(()), {}) if batch.searches is None else search_loss(model, batch.searches, routing)
    answering, more = (0, {}) if batch.trees is None else answer_loss(model, batch.trees, routing)
    return finding + answering, metrics | more


@dataclasses.dataclass
class _Together:
    """Each source has its number of steps. Whichever has more goes on to the stage's end."""

    sources: tuple[SearchBatches | None, LessonBatches]
    steps: tuple[int, int]
    drawn: int = 0

    def get_state(self) -> int:
        return self.drawn

    def set_state(self, state: int) -> None:
        self.drawn = state

    def draw(self, model: Decoder) -> tuple[list[Supervision], dict[str, Any]]:
        parts: list[Any] = []
        for source, steps in zip(self.sources, self.steps, strict=True):
            if source is not None:
                source.set_state(self.drawn)
            parts.append(source.draw(model)[0][0] if source is not None and self.drawn < steps else None)
        self.drawn += 1
        return [Supervision(*parts)], {}


def search_counts(streams: Streams, addressing: Addressing) -> tuple[int, int]:
    """How many scraps and how many training questions SFT has the search make."""
    scraps = addressing.probes_per_unit * len(streams.data.units)
    scraps = max(scraps, min(_MORE_FOR_A_SMALL_CORPUS * scraps, _FEW_SCRAPS))
    return round(scraps), _PASSES_OVER_QUESTIONS * (len(streams.data.train) + len(streams.data.lessons))


def supervised_objective(settings: SFT, addressing: Addressing, reading: Reading, search_steps: int) -> Objective:
    gates = dataclasses.replace(settings, steps=search_steps, learning_rate=addressing.finder_rate)
    optimizer = by_name(
        key_shifts=optax.sgd(optax.linear_schedule(_KEY_RATE * addressing.questions, 0, max(search_steps, 1))),
        gates=make_optimizer(gates),
        adapter=make_optimizer(dataclasses.replace(settings, steps=reading.steps, learning_rate=reading.learning_rate)),
    )
    names = [*(SEARCH if search_steps else ()), *(ADAPTER.names or () if reading.steps else ())]
    optimizer = optax.chain(optimizer, rounding_from(0, "key_shifts"), rounding_from((settings.steps or 0) - 1))
    table = Table("key_shifts", _renumbered) if search_steps else None
    return Objective(named(*names), Routing.BASIC, _supervised_loss, optimizer, table)


def reinforced_objective(settings: RL, rate: float, searches: bool = False) -> Objective:
    loss = AnswerGSPO(settings.temperature, settings.clip_low, settings.clip_high)
    optimizer = make_optimizer(dataclasses.replace(settings, learning_rate=rate))
    if not searches:
        return Objective(named("adapter"), Routing.BASIC, loss, optimizer)
    optimizer = by_name(key_shifts=optax.sgd(_KEY_SPEED * rate), others=optimizer)
    optimizer = optax.chain(optimizer, rounding_from(0, "key_shifts"), rounding_from((settings.steps or 0) - 1))
    return Objective(named("adapter", *SEARCH), Routing.BASIC, loss, optimizer, Table("key_shifts", _renumbered))


@dataclasses.dataclass(frozen=True)
class AdapterStages:
    streams: Streams
    supervised: SFT
    reinforced: RL
    addressing: Addressing
    reading: Reading
    judge: Judge
    has_adapter: bool

    @functools.cached_property
    def syllabus(self) -> Syllabus:
        streams = self.streams
        course = streams.course(self.reading.questions if self.has_adapter and self.reading.enabled else 0)
        return Syllabus([course], [1], Responses(streams.chat), streams.seed)

    @property
    def _has_lessons(self) -> bool:
        return bool(self.syllabus.courses[0].lessons)

    def _searches(self, table: KeyTable, embedder: Encoder) -> SearchBatches:
        streams, (scraps, questions) = self.streams, search_counts(self.streams, self.addressing)
        course, units = streams.course(), streams.data.units
        order = shuffled(range(len(units)), 64 * streams.seed)

        def sought(place: int) -> tuple[Sought, Unit]:
            rng = np.random.default_rng([streams.seed, place])
            if rng.random() * (scraps + questions) < questions:
                one = searches.asked(course, course.lessons[int(rng.integers(len(course.lessons)))], rng)
                return one, units[one.unit]
            unit = units[number := order[place]]
            return searches.scrap(unit, number, rng), unit

        return SearchBatches(sought, self.addressing.questions, streams.chat, embedder, table)

    def sft(self, table: KeyTable, embedder: Encoder | None) -> Stage:
        most = self.supervised.steps or 0
        reading = dataclasses.replace(
            self.reading, steps=min(self.reading.steps or 0, most) if self._has_lessons else 0
        )
        wanted = -(-sum(search_counts(self.streams, self.addressing)) // self.addressing.questions)
        search_steps = 0 if embedder is None else most if most > (reading.steps or 0) else min(wanted, most)
        sources = self._searches(table, embedder) if embedder else None, LessonBatches(self.syllabus, reading.cases)
        steps = max(search_steps, reading.steps or 0)
        objective = supervised_objective(
            dataclasses.replace(self.supervised, steps=steps), self.addressing, reading, search_steps
        )
        names = (*(SEARCH if search_steps else ()), *(("adapter",) if reading.steps else ()))
        return Stage(
            "sft", objective, _Together(sources, (search_steps, reading.steps or 0)), steps, stored=Held(names, "cpt")
        )

    def rl(self, table: KeyTable) -> Stage:
        steps, keys = (self.reinforced.steps or 0) if self._has_lessons else 0, table if table.has_keys else None
        batches = AnswerRollouts(self.syllabus, self.reading, self.reinforced, self.judge, keys)
        objective = reinforced_objective(self.reinforced, self.reading.rl_rate, table.has_keys)
        names = ("adapter", *(SEARCH if keys else ())) if steps else ()
        return Stage("rl", objective, batches, steps, stored=Held(names, "sft"))
