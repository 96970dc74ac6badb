"""The default recipe's SFT and RL, as `Stage` values. They train the finder and the reader, and no expert."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ring_jax.corpus.records import Instruction
from ring_jax.data.lessons import bundled_lessons, own_lessons
from ring_jax.data.streams import Streams
from ring_jax.errors import require
from ring_jax.model.experts import Routing
from ring_jax.model.weights import named
from ring_jax.run.checkpoints import Held
from ring_jax.training.cases import CaseBatches, Course
from ring_jax.training.finder import QueryBatches
from ring_jax.training.losses import LossFn, finder_loss
from ring_jax.training.optimizer import with_index
from ring_jax.training.reader_losses import ExpectedReward, supervised_loss
from ring_jax.training.settings import RL, SFT, Addressing, Reading
from ring_jax.training.step import Objective, Stage

_LESSONS_A_PASSAGE = 8


def head_objective(settings: SFT | RL, addressing: Addressing, reading: Reading) -> Objective:
    """`addressing.questions` is the size of the finder's batch."""
    loss: LossFn = supervised_loss if reading.enabled else finder_loss
    rate, steps = reading.learning_rate, min(settings.steps or 0, reading.steps)
    if isinstance(settings, RL):
        loss, rate, steps = ExpectedReward(settings.rewards), reading.rl_rate, settings.steps or 0
    of_reader = dataclasses.replace(settings, steps=steps, learning_rate=rate, weight_decay=reading.weight_decay)
    trainable = named("finder", *["reader"] * reading.enabled)
    return Objective(trainable, Routing.BASIC, loss, with_index(settings, addressing, of_reader))


@dataclasses.dataclass(frozen=True)
class HeadStages:
    streams: Streams
    general: Sequence[Instruction]
    supervised: SFT
    reinforced: RL
    addressing: Addressing
    reading: Reading
    has_reader: bool
    """It may have one that it does not train: an added corpus keeps a copy of the run's."""
    workers: int = 0

    @functools.cached_property
    def course(self) -> Course:
        """A short run gets no more lessons than it can reach."""
        streams, reading = self.streams, self.reading
        assert streams.directory is not None
        reached = math.ceil((self.supervised.steps or 0) * reading.cases / _LESSONS_A_PASSAGE)
        passages, questions, cloze = (min(x, reached) for x in (reading.passages, reading.questions, reading.cloze))
        lessons = bundled_lessons(passages, self.general, np.random.default_rng(streams.seed))
        lessons += own_lessons(
            streams.data, streams.directory.opens, questions, cloze, np.random.default_rng([streams.seed, 1])
        )
        require(lessons, "The reader has no lessons. Raise Reading.passages, or set Reading.enabled = False.")
        return Course(lessons, streams.chat, self.reinforced.rewards)

    def sft(self) -> Stage:
        triples, steps = self.streams.questions(self.addressing.probes_per_unit), self.supervised.steps or 0
        size = min(self.addressing.questions, math.ceil(max(triples.epoch, 1) / max(steps, 1)))
        queries = QueryBatches(triples.items, size, self.workers)
        stored = Held(("finder", *["reader"] * self.has_reader), "cpt")
        batches = (
            CaseBatches(self.course, self.reading.cases, self.streams.seed, queries)
            if self.reading.enabled
            else queries
        )
        return Stage("sft", self._objective(self.supervised, size), batches, steps, stored=stored)

    def rl(self) -> Stage:
        steps, size = self.reinforced.steps or 0, self.reading.cases // 2
        course = self.course if steps else Course((), self.streams.chat, self.reinforced.rewards)
        batches, stored = CaseBatches(course, size, self.streams.seed), Held(("finder", "reader") * bool(steps), "sft")
        return Stage("rl", self._objective(self.reinforced, size), batches, steps, stored=stored)

    def _objective(self, settings: SFT | RL, questions: int) -> Objective:
        addressing = dataclasses.replace(self.addressing, questions=questions)
        return head_objective(settings, addressing, self.reading)
