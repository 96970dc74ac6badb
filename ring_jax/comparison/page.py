"""A comparison as one HTML page, with no script and nothing to fetch."""

import bisect
import dataclasses
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import jinja2

from ring_jax.comparison.methods import METHODS
from ring_jax.comparison.results import Results

WIDTH, HEIGHT = 720, 340
_LINE = 14  # Of a label, in pixels.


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
    """RING's search can take tens of times as long as a retriever, which would crowd all the others into a corner."""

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


def _with_labels(marks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Moves a label down until it covers no other."""
    placed: list[dict[str, Any]] = []
    for mark in sorted(marks, key=lambda mark: mark["y"]):
        y = mark["y"]
        while any(abs(y - other["label_y"]) < _LINE and abs(mark["x"] - other["x"]) < 90 for other in placed):
            y += 1
        placed.append(mark | {"label_y": y})
    return placed


def _latency_plot(results: Results) -> dict[str, Any] | None:
    timed = {name: one for name, one in results.methods.items() if "answer_seconds" in one.figures}
    if not timed:
        return None
    seconds = [one.figures["answer_seconds"] for one in timed.values()]
    across, up, marks = _LogAxis(WIDTH, min(seconds), max(seconds)), _Axis(HEIGHT, 100), []
    for name, one in timed.items():
        estimate = one.estimates["has_answer"]
        y, low, high = (HEIGHT - up(100 * share) for share in (estimate.value, estimate.low, estimate.high))
        marks.append({"name": name, "x": across(one.figures["answer_seconds"]), "y": y, "low": low, "high": high})
    return {"across": across, "up": up, "marks": _with_labels(marks)}


def _layer_plot(results: Results) -> dict[str, Any] | None:
    curves = {name: one.trial.layers for name, one in results.methods.items() if one.trial.layers}
    if not curves:
        return None
    across, up, marks = _Axis(WIDTH, max(map(len, curves.values()))), _Axis(HEIGHT, max(map(max, curves.values()))), []
    for name, scores in curves.items():
        points = [(across(layer), HEIGHT - up(value)) for layer, value in enumerate(scores, 1)]
        marks.append({"name": name, "x": points[-1][0], "y": points[-1][1], "points": points})
    return {"across": across, "up": up, "marks": _with_labels(marks)}


def page(results: Results) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(pathlib.Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    hues = {name: round(137.5 * i) % 360 for i, name in enumerate(METHODS)}  # The golden angle keeps neighbours apart.
    return template.render(
        results=results,
        latency=_latency_plot(results),
        layers=_layer_plot(results),
        descriptions={name: rival.description for name, rival in METHODS.items()},
        hues=hues,
        width=WIDTH,
        height=HEIGHT,
    )
