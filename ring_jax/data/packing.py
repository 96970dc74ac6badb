"""Packs a stream of examples into batches."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import grain
import numpy as np

from ring_jax.data.ahead import Ahead
from ring_jax.data.batch import Batch, Layout, Row
from ring_jax.data.examples import Example
from ring_jax.parallel import hosts

Examples: TypeAlias = grain.MapDataset[Example] | Sequence[Example]

_FEATURES = ("tokens", "targets", "weights", "is_context", "route")
_OPEN_ROWS = 4


@dataclasses.dataclass(frozen=True)
class _Packer:
    """Makes the rows that Grain's first-fit packer does, but copies once for a row where that does for each example."""

    room: int
    features: tuple[str, ...]

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(layout.room, (*_FEATURES, *(["address"] if layout.addressed else [])))

    def groups(self, examples: Iterable[Example]) -> Iterator[list[list[Example]]]:
        """The examples of a few rows at a time. A group ends before the first example that fits none of its rows."""
        rows: list[list[Example]] = []
        free: list[int] = []
        for example in examples:
            if (length := len(example["tokens"])) > self.room:
                example, length = {name: example[name][: self.room] for name in self.features}, self.room
            for number, space in enumerate(free):
                if length <= space:
                    rows[number].append(example)
                    free[number] -= length
                    break
            else:
                if len(rows) == _OPEN_ROWS:
                    yield rows
                    rows, free = [], []
                rows.append([example])
                free.append(self.room - length)
        if rows:
            yield rows

    def row(self, examples: Sequence[Example]) -> Row:
        lengths = np.array([len(example["tokens"]) for example in examples], np.int32)
        starts = np.cumsum(lengths, dtype=np.int32) - lengths
        row = {name: np.concatenate([example[name] for example in examples]) for name in self.features}
        row["segment_ids"] = np.repeat(np.arange(1, len(examples) + 1, dtype=np.int32), lengths)
        row["positions"] = np.arange(lengths.sum(), dtype=np.int32) - np.repeat(starts, lengths)
        padding = self.room - len(row["tokens"])
        return {name: np.concatenate([values, np.zeros(padding, values.dtype)]) for name, values in row.items()}


def pack(examples: Examples, layout: Layout) -> Iterator[Row]:
    """First-fit rows. An example longer than a row loses its end."""
    packer, each = _Packer.of(layout), map(examples.__getitem__, range(len(examples)))
    return (packer.row(row) for group in packer.groups(each) for row in group)


class _Place(NamedTuple):
    """How far a lane has been read. It is stored as the state of Grain's packer, which older checkpoints hold."""

    example: int = 0
    """The first of the current group."""
    row: int = 0
    """How many of that group's rows have been taken."""

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        return cls(state["parent"]["next_index"], state["next_row"])

    @property
    def state(self) -> dict[str, Any]:
        return {"parent": {"next_index": self.example}, "next_row": self.row}


class _Lane(NamedTuple):
    """One of each run of `among` examples, in rotation: a fixed stride could lock on to a mixture's pattern."""

    examples: grain.MapDataset[Example]
    turn: int
    among: int
    place: _Place = _Place()

    def rows(self, packer: _Packer) -> Iterator[tuple[Row, _Place]]:
        """Each with the place that follows it."""
        first, taken = self.place
        examples: Any = (self.examples[i * self.among + (self.turn + i) % self.among] for i in itertools.count(first))
        for group in packer.groups(examples):
            after = first + sum(map(len, group))
            for number, row in enumerate(group[taken:], taken + 1):
                yield packer.row(row), _Place(first, number) if number < len(group) else _Place(after)
            first, taken = after, 0


def _shares(lanes: dict[int, _Lane], packer: _Packer) -> Iterator[dict[int, tuple[Row, _Place]]]:
    """What one worker adds to each batch."""
    rows = {number: lane.rows(packer) for number, lane in lanes.items()}
    while True:
        yield {number: next(own) for number, own in rows.items()}


class PackedBatches:
    """Batches from an endless stream of examples.

    Row r of every batch packs its own lane of the stream. A host reads only the lanes of its devices, and deals those
    out among its workers, so the global batch is the same for any number of either. With no workers, a thread packs.
    Given several streams, the rows are dealt out among them in turn.
    """

    def __init__(
        self, examples: grain.MapDataset[Example] | list[grain.MapDataset[Example]], layout: Layout, workers: int = 0
    ) -> None:
        streams = examples if isinstance(examples, list) else [examples]

        def lane(row: int) -> _Lane:
            turn, which = divmod(row, len(streams))
            return _Lane(streams[which], turn, len(range(which, layout.rows, len(streams))))

        self._layout, self._lanes = layout, {row: lane(row) for row in layout.local_rows()}
        self._workers = min(workers, len(self._lanes))
        self._ahead: Ahead[dict[int, tuple[Row, _Place]]] | None = None

    def draw(self, model: object) -> tuple[list[Batch], dict[str, Any]]:
        count, rows = max(self._workers, 1), {}
        if self._ahead is None:
            lanes, packer = [*self._lanes.items()], _Packer.of(self._layout)
            makers = [functools.partial(_shares, dict(lanes[worker::count]), packer) for worker in range(count)]
            self._ahead = Ahead(makers, processes=self._workers > 0)
        for _ in range(count):
            for number, (row, place) in next(self._ahead).items():
                rows[number], self._lanes[number] = row, self._lanes[number]._replace(place=place)
        return [self._layout.assemble(rows)], {}

    def get_state(self) -> dict[str, Any]:
        states = hosts.exchange({str(row): lane.place.state for row, lane in self._lanes.items()})
        return {row: state for share in states for row, state in share.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._lanes = {row: lane._replace(place=_Place.of(state[str(row)])) for row, lane in self._lanes.items()}
        self._ahead = None


def fixed_batches(examples: Examples, layout: Layout) -> Iterator[Batch]:
    """Each example once, for measuring a loss."""
    rows = pack(examples, layout)
    while some := list(itertools.islice(rows, layout.rows)):
        yield layout.assemble(dict(enumerate(some)))


def single_row(example: Example) -> Row:
    length = len(example["tokens"])
    return example | {"segment_ids": np.ones(length, np.int32), "positions": np.arange(length, dtype=np.int32)}
