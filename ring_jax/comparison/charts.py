"""Where the report's charts put their marks and labels. Positions are in pixels, from a plot's top left corner."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ring_jax.evaluation.intervals import Estimate

_LETTER, _LINE = 7.3, 15  # Of a label, whose font is of fixed width.
_DOT, _GRID, _MARGIN = 7, 3, 116


@dataclasses.dataclass(frozen=True)
class _Axis:
    """From 0, with round ticks."""

    pixels: int
    most: float

    @property
    def ticks(self) -> list[float]:
        most = self.most or 1
        power = 10 ** math.floor(math.log10(most / 5))
        step = next(size * power for size in (1, 2, 5, 10) if most / (size * power) <= 7)
        return [round(i * step, 9) for i in range(math.ceil(most / step) + 1)]

    def __call__(self, value: float) -> float:
        return round(self.pixels * value / self.ticks[-1], 1)


@dataclasses.dataclass(frozen=True)
class _LogAxis:
    """One method can take tens of times as long as another, which would crowd all the others into a corner."""

    pixels: int
    least: float
    most: float

    @property
    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.least)) - 1, math.floor(math.log10(self.most)) + 2)
        round_ = [size * 10.0**power for power in powers for size in (1, 2, 5)]
        return round_[bisect.bisect_left(round_, self.least) - 1 : bisect.bisect_right(round_, self.most) + 1]

    def __call__(self, value: float) -> float:
        first, *_, last = self.ticks
        return round(self.pixels * math.log(value / first, last / first), 1)


@dataclasses.dataclass(frozen=True)
class Mark:
    name: str
    x: float
    y: float
    whisker: tuple[float, float] | None = None
    """Its top and bottom."""
    line: Sequence[tuple[float, float]] = ()


@dataclasses.dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def nearest(self, x: float, y: float) -> tuple[float, float]:
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)


@dataclasses.dataclass(frozen=True)
class Chart:
    across: _Axis | _LogAxis
    up: _Axis
    marks: Sequence[Mark]
    room: Box
    """For the labels."""

    @property
    def width(self) -> float:
        return self.room.right

    @property
    def height(self) -> int:
        return self.up.pixels

    @functools.cached_property
    def labels(self) -> dict[str, Box]:
        """Each is as near its mark as it can be without covering a mark or a label. The most crowded choose first."""
        dots = [Box(one.x - _DOT, one.y - _DOT, one.x + _DOT, one.y + _DOT) for one in self.marks]
        whiskers = [Box(one.x - 1, one.whisker[0], one.x + 1, one.whisker[1]) for one in self.marks if one.whisker]
        labels: dict[str, Box] = {}
        for mark in sorted(
            self.marks, key=lambda mark: sum(math.hypot(x.x - mark.x, x.y - mark.y) for x in self.marks)
        ):
            labels[mark.name] = self._label(mark, [*dots, *labels.values()], whiskers)
        return labels

    def _label(self, mark: Mark, taken: Sequence[Box], avoided: Sequence[Box]) -> Box:
        room, width = self.room, math.ceil(_LETTER * len(mark.name)) + 4
        left, top = np.mgrid[room.left : room.right - width : _GRID, room.top : room.bottom - _LINE : _GRID]
        right, bottom = left + width, top + _LINE

        def covered(boxes: Sequence[Box]) -> np.ndarray:
            each = ((left < x.right) & (x.left < right) & (top < x.bottom) & (x.top < bottom) for x in boxes)
            return sum(each, np.zeros(left.shape))

        def gap(one: Mark) -> np.ndarray:
            return np.hypot(np.clip(one.x, left, right) - one.x, top + _LINE / 2 - one.y)

        # A label that is nearer another mark than its own is easily misread.
        misleads = gap(mark) - np.min([*map(gap, self.marks)], axis=0)
        best = np.argmin(gap(mark) + misleads + 8 * covered(avoided) + 1e6 * covered(taken))
        return Box(*(float(side.flat[best]) for side in (left, top, right, bottom)))


def against_time(accuracy: Mapping[str, Estimate], seconds: Mapping[str, float], width: int, height: int) -> Chart:
    across = _LogAxis(width, min(seconds.values()), max(seconds.values()))
    up, marks = _Axis(height, min(100, 100 * max(accuracy[name].high for name in seconds) + 5)), []
    for name, own in seconds.items():
        one = accuracy[name]
        y, top, bottom = (round(height - up(100 * share), 1) for share in (one.value, one.high, one.low))
        marks.append(Mark(name, across(own), y, (top, bottom)))
    return Chart(across, up, marks, Box(0, -12, width, height))


def by_layer(curves: Mapping[str, Sequence[float]], width: int, height: int) -> Chart:
    """The labels are in the right margin."""
    across = _Axis(width - _MARGIN, max(map(len, curves.values())))
    up, marks = _Axis(height, max(map(max, curves.values()))), []
    for name, scores in curves.items():
        line = [(across(layer), round(height - up(value), 1)) for layer, value in enumerate(scores, 1)]
        marks.append(Mark(name, *line[-1], line=line))
    return Chart(across, up, marks, Box(across.pixels + 18, -12, width + 2, height + 50))
