"""The reader's lessons, as batches."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from ring_jax.data.chat import Chat
from ring_jax.data.finding import WORDS, Queries, question_codes
from ring_jax.data.lessons import CANDIDATES, Candidate, Lesson
from ring_jax.model.decoder import Decoder
from ring_jax.model.reader import Finding, Sight
from ring_jax.platform.sharding import everywhere
from ring_jax.search.sights import Page, Pair, findings, padded_length, sights, stacked
from ring_jax.training.finder import QueryBatches
from ring_jax.training.rewards import RewardWeights, search_rewards

OCCURRENCES = 3


class Cases(struct.PyTreeNode):
    """Requests, each with its candidates. Every device has them all."""

    sight: Sight
    found: Finding
    numbers: Int[Array, "*microbatch case candidate"]
    """Places in the corpus, or -1."""
    golds: Int[Array, "*microbatch case candidate occurrence 2"]
    """The first and last token of the answer, wherever a candidate has it, and otherwise -1."""
    picking: Float[Array, "*microbatch case candidate"]
    """The reward for picking it."""
    kinds: Int[Array, "*microbatch case"]
    weights: Float[Array, "*microbatch case"]
    queries: Queries
    """For the finder: in RL the cases' own questions, and in SFT a batch of its own."""
    seed: UInt32[Array, "*microbatch"]

    @classmethod
    def abstract(cls, model: Decoder, cases: int, width: int, length: int, queries: Queries) -> Self:
        """A batch of shapes, in one microbatch."""
        arch, pair = model.arch, (cases, width)

        def like(dtype: type, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((1, *shape), dtype, sharding=jax.NamedSharding(model.execution.mesh, jax.P()))

        marks = (like(bool, *pair, length),) * 4
        looks, states = (like(np.float16, *pair, length, last) for last in (2 * arch.layers * arch.heads, arch.embed))
        number, query = like(np.float32, *pair), like(np.float16, *pair, arch.embed)
        sight = Sight(looks, states, like(np.float32, *pair, length), *marks, query, number)
        found, golds = Finding(number, number, like(bool, *pair)), like(np.int32, *pair, OCCURRENCES, 2)
        kinds, weights = like(np.int32, cases), like(np.float32, cases)
        return cls(sight, found, like(np.int32, *pair), golds, number, kinds, weights, queries, like(np.uint32))

    def normalised(self) -> Self:
        return self.replace(weights=self.weights / self.weights.sum(), queries=self.queries.normalised())

    @property
    def size(self) -> Array:
        return self.sight.real.sum()


@dataclasses.dataclass(eq=False)
class Course:
    """Lessons, with the base model's sight of each. It is frozen, so SFT and RL share one pass over them."""

    lessons: Sequence[Lesson]
    chat: Chat
    rewards: RewardWeights
    seen: dict[Pair, tuple[Page, Sight]] = dataclasses.field(default_factory=dict)

    def look(self, model: Decoder) -> None:
        if not self.seen:
            pairs = ((one.unit, lesson.question) for lesson in self.lessons for one in lesson.candidates)
            self.seen = sights(model, self.chat, pairs)

    def golds(self, lesson: Lesson, candidate: Candidate) -> list[tuple[int, int]]:
        """Another document that happens to hold the answer's words does not answer."""
        page, _ = self.seen[candidate.unit, lesson.question]
        if not lesson.answer or candidate.unit.source != lesson.candidates[0].unit.source:
            return []
        places = [found.span() for found in re.finditer(re.escape(lesson.answer), page.content, re.I)]
        spans = {span: place for place in places if (span := page.around(*place))}
        exact = [span for span, place in spans.items() if page.starts[span[0]] == place[0]]
        return (exact or [*spans])[:OCCURRENCES]

    def length(self, lesson: Lesson) -> int:
        return padded_length(max(len(self.seen[one.unit, lesson.question][1].real) for one in lesson.candidates))

    def cases(self, lessons: Sequence[Lesson], width: int, queries: Queries, seed: int) -> Cases:
        shape, seen, found = (len(lessons), width), list[Sight | None](), list[Candidate | None]()
        numbers, picking = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        golds = np.full((*shape, OCCURRENCES, 2), -1, np.int32)
        for i, lesson in enumerate(lessons):
            spare = [None] * (width - len(lesson.candidates))
            seen += [*(self.seen[one.unit, lesson.question][1] for one in lesson.candidates), *spare]
            found += [*lesson.candidates, *spare]
            for j, one in enumerate(lesson.candidates):
                numbers[i, j], gold = one.number, lesson.candidates[0].unit
                for k, span in enumerate(self.golds(lesson, one)):
                    golds[i, j, k] = span
                if lesson.answer and width > 1:
                    picking[i, j] = search_rewards(one.unit, gold, lesson.reference, self.rewards)["search"]
        flat = stacked(seen, self.length(lessons[0])), findings(found)
        kinds, weights = np.array([lesson.kind for lesson in lessons], np.int32), np.ones(len(lessons), np.float32)
        rest: Any = numbers, golds, picking, kinds, weights, queries, np.uint32(seed)
        return Cases(*jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), flat), *rest)


class CaseBatches:
    """A batch is drawn by its number alone, from lessons of one padded length."""

    def __init__(self, course: Course, size: int, seed: int, finder: QueryBatches | None = None) -> None:
        """With `finder`, the batches are SFT's: a lesson has only its first candidate."""
        self._course, self._size, self._seed, self._finder, self._drawn = course, size, seed, finder, 0

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state

    @functools.cached_property
    def _table(self) -> tuple[Sequence[Lesson], np.ndarray, np.ndarray]:
        width = 1 if self._finder else CANDIDATES
        lessons = [dataclasses.replace(one, candidates=one.candidates[:width]) for one in self._course.lessons]
        return lessons, np.array([one.weight for one in lessons]), np.array([*map(self._course.length, lessons)])

    def draw(self, model: Decoder) -> tuple[list[Cases], dict[str, Any]]:
        self._course.look(model)
        (lessons, weights, lengths), rng = (
            self._table,
            np.random.default_rng([self._seed, self._drawn, bool(self._finder)]),
        )
        alike = weights * (lengths == rng.choice(lengths, p=weights / weights.sum()))
        some = [lessons[i] for i in rng.choice(len(lessons), self._size, p=alike / alike.sum())]
        if self._finder:
            queries = self._finder.batch(self._drawn)
        else:
            codes = question_codes([lesson.question for lesson in some], self._size, WORDS)
            queries = Queries(codes, np.zeros(self._size, np.int32), np.ones(self._size, np.float32))  # type: ignore[arg-type]
        self._drawn += 1
        cases = self._course.cases(some, 1 if self._finder else CANDIDATES, queries, int(rng.integers(2**32)))
        return [everywhere(jax.tree.map(lambda x: x[None], cases), model.execution.mesh)], {}
