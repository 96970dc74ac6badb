"""Trains a primer in the one loop, SFT and then RL; and finds the one that a run is to start from."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence

from etils import epath

from ring_jax.answering.readers import reader_of
from ring_jax.bundled import BUNDLED
from ring_jax.console import say
from ring_jax.data.chat import Chat
from ring_jax.data.responses import Responses
from ring_jax.errors import require
from ring_jax.evaluation.judges import Judge, match_judge
from ring_jax.files.storage import user_cache
from ring_jax.model.adapter import Adapter
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.query_encoder import QueryEncoder
from ring_jax.model.weights import named
from ring_jax.parallel import hosts
from ring_jax.parallel.sharding import round_up
from ring_jax.priming import exam
from ring_jax.priming.courses import BUNDLED_FILES, Subject
from ring_jax.priming.searching import token_vectors, train_encoder
from ring_jax.run.folder import RunFolder
from ring_jax.run.primer import TOKEN_VECTORS, Primer
from ring_jax.settings import Settings
from ring_jax.training.adapter_stages import ADAPTER, reinforced_objective
from ring_jax.training.answering import LessonBatches, Syllabus, answer_loss
from ring_jax.training.answering_rl import AnswerRollouts
from ring_jax.training.embedder import Encoder
from ring_jax.training.optimizer import make_optimizer
from ring_jax.training.resuming import StageRunner
from ring_jax.training.step import Objective, Stage

SHIPPED = epath.Path(BUNDLED / "primer")
_EXAMINED, _EXAMINED_BARE = 50, 24
"""Lessons of each kind."""


@dataclasses.dataclass(frozen=True)
class Primers:
    """For one base model."""

    base: Base
    model: Decoder
    chat: Chat
    settings: Settings

    def for_a_run(self, embedder: str | None, given: Primer | None = None, work: epath.Path | None = None) -> Primer:
        """Each part is the `given` one's, or shipped, or in this user's cache, or made from the bundled lessons.

        `work` is for its checkpoints, if not the cache. The same call resumes from them.
        """
        reading = self.settings.reading
        shipped = Primer.load(SHIPPED) if reading.passages is None and Primer.exists(SHIPPED) else None
        shipped = shipped if shipped and shipped.base["checksum"] == self.base.checksum else None
        reads = (given or shipped) if reading.enabled else None
        reads = reads or self._cached("reading", work, self._from_the_bundled_lessons)
        if embedder is None:
            return reads.with_encoder(None, None)
        searches = next((one for one in (given, shipped) if one and one.embedder == embedder), None)
        if searches is None or TOKEN_VECTORS not in searches.arrays:
            make = functools.partial(self._with_an_encoder, embedder, searches)
            searches = self._cached([embedder, searches and searches.digest], work, make)
        return reads.searching_as(searches)

    def _cached(self, part: object, work: epath.Path | None, make: Callable[[epath.Path], Primer]) -> Primer:
        name = hashlib.sha256(json.dumps([part, self._digest]).encode()).hexdigest()[:24]
        cached = epath.Path(user_cache("primers", name))
        if all(hosts.exchange(Primer.exists(cached))):
            return Primer.load(cached)
        own = work / name if work else cached / "work"
        primer = make(own)
        primer.save(cached)
        hosts.on_primary(lambda: own.rmtree() if own.exists() else None)
        return primer

    def _with_an_encoder(self, embedder: str, shipped: Primer | None, work: epath.Path) -> Primer:
        empty, passages = Primer.of(self.base, {}, None), self.settings.reading.passages
        if shipped is None:
            return self.searching(
                [Subject.bundled(passages, self.chat)] if passages != 0 else [], embedder, empty, work
            )
        vectors = token_vectors(Encoder.load(embedder, self.model.execution.mesh), self.chat, self.model.arch.vocab)
        return empty.searching_as(dataclasses.replace(shipped, arrays=shipped.arrays | {TOKEN_VECTORS: vectors}))

    def searching(self, subjects: Sequence[Subject], embedder: str, start: Primer, work: epath.Path) -> Primer:
        """With a query encoder, which goes on from the one that `start` has for this embedder, if it has one."""
        model, settings = self.model, self.settings
        teacher = Encoder.load(embedder, model.execution.mesh)
        encoder = start.encoder(model) if start.embedder == embedder else None
        if encoder is None:
            vectors = token_vectors(teacher, self.chat, model.arch.vocab)
            encoder = QueryEncoder.started(model.arch, vectors, settings.seed, model.execution.mesh)
        if subjects:
            encoder = train_encoder(
                model, encoder, [one.taught for one in subjects], teacher, self.chat, settings, work
            )
        return start.with_encoder(embedder, encoder)

    @property
    def _digest(self) -> str:
        """Of all that a primer from the bundled lessons depends on, but for the seed: any will do."""
        settings = self.settings.to_dict()
        sizes = [
            settings["reading"][name]
            for name in ("enabled", "passages", "cases", "rl_questions", "group", "minibatches")
        ]
        spelled = json.dumps([self.base.checksum, settings["priming"], sizes, settings["rl"]["rewards"]])
        return hashlib.sha256(b"".join([spelled.encode(), *(file.read_bytes() for file in BUNDLED_FILES)])).hexdigest()[
            :24
        ]

    def _from_the_bundled_lessons(self, work: epath.Path) -> Primer:
        passages, enabled = self.settings.reading.passages, self.settings.reading.enabled
        if passages == 0:
            return Primer.of(self.base, {}, self._fresh() if enabled else None)
        subject = Subject.bundled(passages, self.chat)
        if not (enabled and self.settings.priming.always):
            marks = exam.marks(reader_of(self.model, self.chat, None), subject.held_out, _EXAMINED_BARE)
            if not enabled or exam.reads_well(marks):
                say(f"{self.base.name} {'reads well by itself, and needs' if enabled else 'gets'} no answer adapter.")
                return Primer.of(self.base, exam.report({subject.name: marks}), None)
        say(f"Teaching {self.base.name} to read. That is done once, and kept in {user_cache('primers')}.")
        return self.trained([subject], work)

    def _fresh(self) -> Adapter:
        mesh = self.model.execution.mesh
        return Adapter(self.model.arch, self.settings.priming.rank, mesh).started(self.settings.seed, mesh)

    def trained(
        self,
        subjects: Sequence[Subject],
        work: epath.Path,
        start: Primer | None = None,
        stages: Sequence[str] = ("sft", "rl"),
        judge: Judge = match_judge,
    ) -> Primer:
        settings, priming, model = self.settings, self.settings.priming, self.model.adapted(None)
        courses = [subject.taught for subject in subjects]
        shares = priming.shares or [math.sqrt(len(course.sittings)) for course in courses]
        require(
            len(shares) == len(courses),
            f"Priming.shares needs a number for each of the {len(courses)} sets of lessons.",
        )
        syllabus, reading = Syllabus(courses, shares, Responses(self.chat), settings.seed), settings.reading
        steps = priming.steps
        if steps is None:
            steps = math.ceil(priming.epochs * sum(len(course.sittings) for course in courses) / reading.cases)
        rl_steps = round_up(steps // 10, reading.minibatches) if priming.rl_steps is None else priming.rl_steps
        say(f"Steps: SFT {steps:,}, RL {rl_steps:,}.")

        def sft() -> Stage:
            own = dataclasses.replace(settings.sft, steps=steps, learning_rate=priming.learning_rate)
            objective = Objective(named("adapter"), Routing.BASIC, answer_loss, make_optimizer(own))
            return Stage("sft", objective, LessonBatches(syllabus, reading.cases), steps, stored=ADAPTER)

        def rl() -> Stage:
            own = dataclasses.replace(settings.rl, steps=rl_steps)
            rollouts = AnswerRollouts(dataclasses.replace(syllabus, seed=settings.seed + 1), reading, own, judge)
            return Stage("rl", reinforced_objective(own, priming.rl_rate), rollouts, rl_steps, stored=ADAPTER)

        def begin() -> None:
            model.adapter = (start and start.adapter(model)) or self._fresh()

        begin()
        builders = {name: stage for name, stage in (("sft", sft), ("rl", rl)) if name in stages}
        StageRunner(RunFolder(work), model, builders, begin, settings.checkpointing).train()
        reader = reader_of(self.model, self.chat, model.adapter)
        marks = {subject.name: exam.marks(reader, subject.held_out, _EXAMINED) for subject in subjects}
        made = Primer.of(self.base, exam.report(marks), model.adapter)
        return made.searching_as(start) if start else made
