"""What units are found by: each one's key and its words. Units with like keys share a cell."""

import dataclasses
import functools
import io
import math
import zipfile
from typing import Self

import numpy as np
from etils import epath
from jaxtyping import Float, Int, Int8

from ring_jax.data.word_table import Words, WordTable, runs
from ring_jax.errors import RingError
from ring_jax.files.storage import write_atomically
from ring_jax.model.query_encoder import KEY_SCALE, quantised

MOST_SCANNED = 8192
"""A search scores about this many units for their keys, and as many for their words, however large the corpus."""
_ROUNDS, _SAMPLED_FOR_A_CELL, _AT_ONCE = 8, 32, 16384


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KeyTable:
    words: Words
    keys: Int8[np.ndarray, "unit width"]
    """They have no width in a run with no embedder."""
    cells: Int[np.ndarray, " unit"]

    @classmethod
    def of(cls, words: Words, keys: np.ndarray | None = None) -> Self:
        keys = np.zeros((len(words), 0), np.int8) if keys is None else keys
        is_small = len(keys) <= MOST_SCANNED or not keys.shape[1]
        return cls(
            words, keys, np.zeros(len(keys), np.int32) if is_small else cells_of(keys, 2 * math.isqrt(len(keys)))
        )

    @property
    def has_keys(self) -> bool:
        return self.keys.shape[1] > 0

    def shifted(self, shifts: Float[np.ndarray, "row width"]) -> Self:
        """With what training has added to the keys."""
        return dataclasses.replace(self, keys=quantised(self.keys / KEY_SCALE + shifts[: len(self.keys)]))

    @functools.cached_property
    def _by_cell(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The units in the order of their cells; and each cell's start, size and centre."""
        order = np.argsort(self.cells, kind="stable")
        _, starts, sizes = np.unique(self.cells[order], return_index=True, return_counts=True)
        sums = [self.keys[order[start : start + size]].sum(0) for start, size in zip(starts, sizes, strict=True)]
        return order, starts, sizes, _normalised(np.array(sums, np.float32))

    def near(self, vector: Float[np.ndarray, " width"], most: int) -> Int[np.ndarray, " some"]:
        """The units of the cells that are nearest, up to the one that brings them to `most`."""
        order, starts, sizes, centres = self._by_cell
        cells = np.argsort(-(centres @ vector))
        cells = cells[: 1 + np.searchsorted(np.cumsum(sizes[cells]), most)]
        return order[runs(starts[cells], sizes[cells])]

    def revised(self, more: Self, rows: np.ndarray) -> Self:
        """These rows, numbered through its own and then those of `more`, which join the nearest cells."""
        assert isinstance(self.words, WordTable) and isinstance(more.words, WordTable)
        order, starts, _, centres = self._by_cell
        cells = np.concatenate([self.cells, self.cells[order[starts]][_nearest(more.keys, centres)]])
        return type(self)(
            self.words.joined(more.words).keeping(rows), np.vstack([self.keys, more.keys])[rows], cells[rows]
        )

    def save(self, path: epath.Path) -> None:
        assert isinstance(self.words, WordTable)
        words = {field.name: getattr(self.words, field.name) for field in dataclasses.fields(self.words)}
        np.savez_compressed(buffer := io.BytesIO(), keys=self.keys, cells=self.cells, **words)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as own:
                return cls(WordTable(own["counts"], own["hashes"], own["weights"]), own["keys"], own["cells"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RingError(f"{path} is missing or damaged. Restore it from a copy.") from error


def cells_of(keys: Int8[np.ndarray, "unit width"], count: int) -> Int[np.ndarray, " unit"]:
    """Spherical k-means, fitted on a sample."""
    sample = keys[np.random.default_rng(0).permutation(len(keys))[: _SAMPLED_FOR_A_CELL * count]].astype(np.float32)
    centres = _normalised(sample[:count])
    for _ in range(_ROUNDS):
        np.add.at(centres, _nearest(sample, centres), sample)
        centres = _normalised(centres)
    return _nearest(keys, centres)


def _nearest(keys: np.ndarray, centres: np.ndarray) -> np.ndarray:
    parts = np.array_split(keys, 1 + len(keys) // _AT_ONCE)
    return np.concatenate([(part.astype(np.float32) @ centres.T).argmax(1) for part in parts]).astype(np.int32)


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9)
