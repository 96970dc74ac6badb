"""Starts the finder in closed form, and gives SFT the questions that train it."""

import math
from collections.abc import Sequence
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ring_jax.corpus.records import Triple, Unit
from ring_jax.data.finding import Queries, question_codes, starting_row
from ring_jax.model.decoder import Decoder
from ring_jax.model.index import FINDER_WIDTH, Index
from ring_jax.sharding import sharding
from ring_jax.training.step import BatchSource

WORDS = 16


def start_index(index: Index, units: Sequence[Unit], *, compact: bool) -> None:
    """Addresses start at zero. Each host fits only the finder's rows that its devices hold."""
    finder, addresses = index.finder.get_value(), index.addresses.get_value()

    def fitted(place: Any) -> np.ndarray:
        numbers = range(finder.shape[0])[place[0]]
        rows = np.zeros((len(numbers), finder.shape[1]), np.float32)
        for row, number in zip(rows, numbers, strict=True):
            if number < len(units):
                row[:] = starting_row(units[number])
        return rows.astype(jnp.bfloat16).astype(np.float32) if compact else rows

    index.finder.set_raw_value(jax.make_array_from_callback(finder.shape, finder.sharding, fitted))
    index.addresses.set_raw_value(jnp.zeros(addresses.shape, addresses.dtype, device=addresses.sharding))


def abstract_queries(size: int, microbatches: int, mesh: Mesh) -> Queries:
    """A batch of shapes, for compiling."""

    def like(dtype: type, *more: int) -> Any:
        shape = microbatches, math.ceil(size / microbatches), *more
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, (None,) * len(shape)))

    return Queries(like(np.uint8, WORDS, FINDER_WIDTH // 8), like(np.int32), like(np.float32))


class QueryBatches:
    """Batches of `size` questions: by themselves, or inside the batches of a source that teaches the single pass."""

    def __init__(self, triples: grain.MapDataset[Triple], size: int, mesh: Mesh, beside: BatchSource | None) -> None:
        self._triples, self._size, self._mesh, self._beside = triples, size, mesh, beside
        self._drawn = 0

    def get_state(self) -> list[Any]:
        return [self._drawn, self._beside and self._beside.get_state()]

    def set_state(self, state: list[Any]) -> None:
        self._drawn = state[0]
        if self._beside:
            self._beside.set_state(state[1])

    def draw(self, model: Decoder) -> tuple[list[Any], dict[str, Any]]:
        if self._beside is None:
            return [self._queries(1)], {}
        batches, logs = self._beside.draw(model)
        return [batch.replace(for_finder=self._queries(len(batch.tokens))) for batch in batches], logs

    def _queries(self, microbatches: int) -> Queries:
        triples = [self._triples[number] for number in range(self._drawn, self._drawn + self._size)]
        self._drawn += self._size
        rows = microbatches * math.ceil(self._size / microbatches)
        units, weights = np.zeros(rows, np.int32), np.zeros(rows, np.float32)
        units[: self._size], weights[: self._size] = [triple.unit for triple in triples], 1

        def placed(array: Any) -> jax.Array:
            array = array.reshape(microbatches, -1, *array.shape[1:])
            everywhere = sharding(self._mesh, array.shape, (None,) * array.ndim)
            return jax.make_array_from_callback(array.shape, everywhere, array.__getitem__)

        return Queries(*map(placed, (question_codes([one.question for one in triples], rows, WORDS), units, weights)))
