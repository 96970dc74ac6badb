"""Packs a stream of examples into batches, with Grain."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import grain
import numpy as np

from ring_jax.data.batch import Batch, Layout, Row
from ring_jax.data.examples import Example
from ring_jax.platform import hosts

_FEATURES = ("tokens", "targets", "weights", "is_context", "route")
_OPEN_ROWS = 4


def pack(examples: grain.MapDataset[Example], layout: Layout) -> grain.IterDataset[Row]:
    """First-fit rows. An example longer than a row loses its end."""
    room, features = layout.room, (*_FEATURES, *["address"] * layout.addressed)
    cut = examples.map(lambda example: {name: example[name][:room] for name in features})
    rows = grain.experimental.FirstFitPackIterDataset(
        cut.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct=dict.fromkeys(features, room),
        num_packing_bins=_OPEN_ROWS,
        shuffle_bins=False,
    )
    return rows.map(
        lambda row: (
            {name: row[name] for name in features}
            | {"segment_ids": row["tokens_segment_ids"], "positions": row["tokens_positions"]}
        )
    )


def _lane(examples: grain.MapDataset[Example], row: int, rows: int) -> grain.MapDataset[Example]:
    """One of each run of `rows` examples, in rotation: a fixed stride could lock on to a mixture's pattern."""
    return grain.MapDataset.range(len(examples) // rows).map(lambda i: examples[i * rows + (row + i) % rows])


class PackedBatches:
    """Batches from an endless stream of examples.

    Row r of every batch packs its own lane of the stream. A host reads only the lanes of its devices, and the global
    batch is the same for any number of hosts. Given several streams, the rows are dealt out among them in turn.
    """

    def __init__(self, examples: grain.MapDataset[Example] | list[grain.MapDataset[Example]], layout: Layout) -> None:
        streams = examples if isinstance(examples, list) else [examples]

        def lane(row: int) -> grain.MapDataset[Example]:
            turn, which = divmod(row, len(streams))
            return _lane(streams[which], turn, len(range(which, layout.rows, len(streams))))

        self._layout = layout
        self._lanes = {row: iter(pack(lane(row), layout)) for row in layout.local_rows()}

    def draw(self, model: object) -> tuple[list[Batch], dict[str, Any]]:
        return [self._layout.assemble({row: next(lane) for row, lane in self._lanes.items()})], {}

    def get_state(self) -> dict[str, Any]:
        states = hosts.exchange({str(row): lane.get_state() for row, lane in self._lanes.items()})
        return {row: state for share in states for row, state in share.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        for row, lane in self._lanes.items():
            lane.set_state(state[str(row)])


def fixed_batches(examples: Sequence[Example], layout: Layout) -> Iterator[Batch]:
    """Each example once, for measuring a loss."""
    rows = iter(pack(grain.MapDataset.source(examples), layout))
    while some := list(itertools.islice(rows, layout.rows)):
        yield layout.assemble(dict(enumerate(some)))


def single_row(example: Example) -> Row:
    length = len(example["tokens"])
    return example | {"segment_ids": np.ones(length, np.int32), "positions": np.arange(length, dtype=np.int32)}
