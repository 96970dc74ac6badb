"""Times rivals in turns, so that a change in the machine's speed falls on all of them."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float
    """The median of the calls after the first two."""
    compile_seconds: float
    """How much longer those two took."""


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(works: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Timing]:
    """Each work must wait for its own result."""
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(2 + repeats)]
    medians = {name: statistics.median(times[name] for times in rounds[2:]) for name in works}
    return {
        name: Timing(median, max(0.0, rounds[0][name] + rounds[1][name] - 2 * median))
        for name, median in medians.items()
    }
