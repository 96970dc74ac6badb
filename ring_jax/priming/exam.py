"""How well a model reads, on lessons that it was not trained on."""

import collections
from typing import Any

import numpy as np

from ring_jax.answering.readers import Case, Reader
from ring_jax.console import doing
from ring_jax.data.lessons import Course
from ring_jax.data.responses import Context, Marker, taught
from ring_jax.decode.prefill import chunked
from ring_jax.evaluation import matching
from ring_jax.evaluation.intervals import proportion
from ring_jax.settings.answering import Search

_AT_ONCE = 16
_READS_WELL = {"has_answer": 0.7, "tells_apart": 0.75}
_BEYOND_THE_COMMONER, _FEWEST_YES_OR_NO = 0.1, 16


def marks(reader: Reader, course: Course, each: int) -> dict[str, Any]:
    """On up to `each` lessons of each kind: a fact, a long answer, a yes or a no, and none.

    `tells_apart` is the chance that a question which its passage answers gets higher odds than one which it does not.
    """
    by_kind = collections.defaultdict(list)
    for lesson in map(course.lessons.__getitem__, np.random.default_rng(0).permutation(len(course.lessons))):
        marker = taught(lesson, course.units[lesson.unit])[0]
        if lesson.partner is None and not lesson.history:
            by_kind[Marker.YES if marker is Marker.NO else marker].append(lesson)
    lessons = sorted((one for own in by_kind.values() for one in own[:each]), key=lambda one: one.unit)
    odds, right, f1, verdicts = {True: list[float](), False: list[float]()}, list[bool](), list[float](), list[bool]()
    with doing("examining how it reads", len(lessons), "questions") as work:
        for some in chunked(lessons, _AT_ONCE):
            judged = reader.judge([Case(Context((course.units[one.unit],)), one.question) for one in some])
            for one, own in zip(some, judged.log_odds.tolist(), strict=True):
                odds[bool(one.answers)].append(own)
            rows = [row for row, one in enumerate(some) if one.answers]
            for one, response in zip(map(some.__getitem__, rows), judged.write(rows, Search(coverage=0)), strict=True):
                if one.yes_or_no is None:
                    right.append(matching.has_answer(response.text, one.answers))
                    f1.append(matching.f1(response.text, one.answers))
                else:
                    verdicts.append(response.marker is (Marker.YES if one.yes_or_no else Marker.NO))
            work.done += len(some)
    found: dict[str, Any] = {"has_answer": np.mean(right), "f1": np.mean(f1)} if right else {}
    if all(odds.values()):
        found["tells_apart"] = np.mean(np.greater.outer(odds[True], odds[False]))
        # The log-odds between two Gaussians of one spread.
        (yes, no), spread = map(np.mean, odds.values()), np.mean([*map(np.var, odds.values())])
        found["scale"] = max(yes - no, 0) / (spread + 1e-9)
        found["offset"] = -found["scale"] * (yes + no) / 2
    if len(verdicts) >= _FEWEST_YES_OR_NO:
        yes = np.mean([one.yes_or_no for one in lessons if one.yes_or_no is not None])
        found |= {
            "yes_or_no": np.mean(verdicts),
            "yes_or_no_at_least": proportion(verdicts).low,
            "commoner": max(yes, 1 - yes),
        }
    return {name: round(float(value), 3) for name, value in found.items()} | {"questions": len(lessons)}


def report(each: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A yes or a no is said only by a model that beats the commoner one by ten points, surely and in every subject."""
    leads = [one["yes_or_no_at_least"] - one["commoner"] for one in each.values() if "yes_or_no" in one]
    calibration = [np.mean([one.get(name, 0) for one in each.values()]).item() for name in ("scale", "offset")]
    return {
        "subjects": each,
        "calibration": calibration,
        "says_yes_or_no": bool(leads) and min(leads) >= _BEYOND_THE_COMMONER,
    }


def reads_well(own: dict[str, Any]) -> bool:
    return all(own.get(name, 0) >= least for name, least in _READS_WELL.items())
