"""Times rivals in turns, so that a change in the machine's speed falls on all of them."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float
    """The median of the calls after the first one or two, which warm up."""
    compile_seconds: float
    """How much longer those took."""


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(works: Mapping[str, Callable[[], object]], repeats: int, warm_ups: int = 2) -> dict[str, Timing]:
    """Each work must wait for its own result."""
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(warm_ups + repeats)]
    medians = {name: statistics.median(times[name] for times in rounds[warm_ups:]) for name in works}
    return {
        name: Timing(median, max(0.0, sum(times[name] - median for times in rounds[:warm_ups])))
        for name, median in medians.items()
    }
