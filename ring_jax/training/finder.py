"""Starts the finder in closed form, and gives SFT the questions that train it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ring_jax.console import doing
from ring_jax.corpus.records import Triple, Unit
from ring_jax.data.ahead import Ahead
from ring_jax.data.finding import WORDS, Queries, question_codes, starting_rows
from ring_jax.decode.prefill import chunked
from ring_jax.model.decoder import Decoder
from ring_jax.model.index import FINDER_WIDTH, Index
from ring_jax.platform.sharding import everywhere, sharding

_FITTED_AT_ONCE = 256


def start_index(index: Index, units: Sequence[Unit], *, compact: bool) -> None:
    """Addresses start at zero. Each host fits only the finder's rows that its devices hold."""
    finder, addresses = index.finder.get_value(), index.addresses.get_value()

    def fitted(place: Any) -> np.ndarray:
        numbers = range(finder.shape[0])[place[0]]
        rows = np.zeros((len(numbers), finder.shape[1]), np.float32)
        real = range(numbers.start, min(numbers.stop, len(units)))
        with doing("fitting the finder", len(real), "units") as work:
            for some in chunked(real, _FITTED_AT_ONCE):
                rows[some[0] - real.start :][: len(some)] = starting_rows([units[number] for number in some])
                work.done += len(some)
        return rows.astype(jnp.bfloat16).astype(np.float32) if compact else rows

    index.finder.set_raw_value(jax.make_array_from_callback(finder.shape, finder.sharding, fitted))
    index.addresses.set_raw_value(jnp.zeros(addresses.shape, addresses.dtype, device=addresses.sharding))


def _everywhere(shape: tuple[int, ...], dtype: Any, mesh: Mesh) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, (None,) * len(shape)))


def abstract_queries(size: int, mesh: Mesh) -> Queries:
    """A batch of shapes, in one microbatch. Every device has all the questions, and its own share of the units."""
    codes = _everywhere((1, size, WORDS, FINDER_WIDTH // 8), np.uint8, mesh)
    return Queries(codes, _everywhere((1, size), np.int32, mesh), _everywhere((1, size), np.float32, mesh))


def _queries(triples: grain.MapDataset[Triple], size: int, first: int, step: int) -> Iterator[Queries]:
    for number in itertools.count(first, step):
        some: Any = [triples[i] for i in range(number * size, (number + 1) * size)]
        codes = question_codes([triple.question for triple in some], size, WORDS)
        units: Any = np.array([triple.unit for triple in some], np.int32)
        yield Queries(codes, units, np.ones_like(units, np.float32))  # type: ignore[arg-type]


class QueryBatches:
    def __init__(self, triples: grain.MapDataset[Triple], size: int, workers: int = 0) -> None:
        self._triples, self._size, self._workers, self._drawn = triples, size, workers, 0
        self._ahead: Ahead[Queries] | None = None
        self._coming = 0

    def get_state(self) -> int:
        return self._drawn

    def set_state(self, state: int) -> None:
        self._drawn = state

    def batch(self, number: int) -> Queries:
        """Those that follow it are then made ahead."""
        if self._ahead is None or number != self._coming:
            count = max(self._workers, 1)
            makers = [functools.partial(_queries, self._triples, self._size, number + i, count) for i in range(count)]
            self._ahead = Ahead(makers, processes=self._workers > 0)
        self._coming = number + 1
        return next(self._ahead)

    def draw(self, model: Decoder) -> tuple[list[Queries], dict[str, Any]]:
        self._drawn += 1
        return [everywhere(jax.tree.map(lambda x: x[None], self.batch(self._drawn - 1)), model.execution.mesh)], {}
