"""SFT for the answer adapter: cross-entropy on each response, which for a passage that does not answer is one token."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import grain
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.data.lessons import Course, Sitting
from ring_jax.data.responses import LONGEST_PROMPT, LONGEST_RESPONSE, Responses
from ring_jax.data.streams import shuffled
from ring_jax.data.trees import Branch, Leaf, Trees, as_one_microbatch
from ring_jax.decode import passages
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.layers import Hidden
from ring_jax.parallel.sharding import batch_shards, round_up
from ring_jax.training.losses import Metrics

ROW_LENGTH = LONGEST_PROMPT + LONGEST_RESPONSE
_USUAL_LENGTH = 96
"""A longer row would fill up with questions that are easy to turn down."""
_MARKER_WEIGHT, _SLOT_STRIDE, _MOST_MISFITS = 2.0, 128, 4


@dataclasses.dataclass(frozen=True, eq=False)
class Syllabus:
    """Courses, each with its share of the sittings. It is endless, and any place in it can be looked up."""

    courses: Sequence[Course]
    shares: Sequence[float]
    responses: Responses
    seed: int

    @functools.cached_property
    def sittings(self) -> grain.MapDataset[tuple[Course, Sitting]]:
        own = (
            shuffled(course.sittings, 64 * self.seed + number).map(lambda sitting, course=course: (course, sitting))
            for number, course in enumerate(self.courses)
        )
        return grain.MapDataset.mix([*own], [round(100 * share / max(self.shares)) or 1 for share in self.shares])


def prefix_slots(passages: Sequence[Sequence[int]]) -> int:
    return round_up(max(2 * _SLOT_STRIDE, *map(len, passages)), _SLOT_STRIDE)


class LessonBatches:
    """A batch is drawn by its number alone."""

    def __init__(self, syllabus: Syllabus, rows: int) -> None:
        self._syllabus, self._rows, self._drawn = syllabus, rows, 0

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state

    def draw(self, model: Decoder) -> tuple[list[Trees], dict[str, Any]]:
        self._drawn += 1
        return [as_one_microbatch(self.batch(model, self._drawn - 1))], {}

    def batch(self, model: Decoder, number: int) -> Trees:
        texts, rows = zip(*map(self._row, range(number * self._rows, (number + 1) * self._rows)), strict=True)
        mesh = model.execution.mesh
        order = np.arange(round_up(len(rows), batch_shards(mesh))) % len(rows)
        prefix = passages.encode(model.adapted(None), texts, order.tolist(), prefix_slots(texts))
        fits = max(sum(map(len, row)) for row in rows) <= _USUAL_LENGTH
        return Trees.of(prefix, rows, _USUAL_LENGTH if fits else ROW_LENGTH, mesh)

    def _row(self, number: int) -> tuple[list[int], list[Branch]]:
        (course, sitting), responses = self._syllabus.sittings[number], self._syllabus.responses
        context, exercises = course.exercises(sitting, np.random.default_rng([self._syllabus.seed, number]))
        branches, room, misfits = list[Branch](), _USUAL_LENGTH, 0
        for one in exercises:
            tokens = responses.tokens(one.marker, one.written)
            leaf = Leaf(tokens, [_MARKER_WEIGHT, *[1.0] * (len(tokens) - 1)])
            if len(branch := Branch(responses.prompt(one.question, one.history), [leaf])) <= room or not branches:
                branches, room = [*branches, branch], room - len(branch)
            elif (misfits := misfits + 1) == _MOST_MISFITS:
                break
        return responses.passage(context), branches


def forward(model: Decoder, trees: Trees) -> Hidden:
    positions = trees.prefix.lengths[:, None] + trees.positions
    return model.adapted(model.adapter)(trees.tokens, positions, trees.view, Routing.BASIC)[0]


def answer_loss(model: Decoder, trees: Trees, routing: Routing) -> tuple[Array, Metrics]:
    log_probs = model.log_probs(forward(model, trees), trees.targets, trees.weights > 0)
    is_marker = trees.picks > 0
    parts = {"marker_loss": is_marker, "answer_loss": (trees.weights > 0) & ~is_marker}
    metrics = {name: -jnp.sum(log_probs * where) / where.sum().clip(1) for name, where in parts.items()}
    return -jnp.sum(trees.weights * log_probs), metrics
