"""The runs that the benchmark compares."""

import dataclasses
from collections.abc import Iterable
from typing import Self

from benchmarks.facts.language import Split

UNITS = 128


@dataclasses.dataclass(frozen=True)
class Arm:
    name: str
    gin_files: tuple[str, ...] = ()
    """Applied after `runs/facts.gin`."""
    gin_params: tuple[str, ...] = ()
    units: int = UNITS
    parent: str | None = None
    """The arm that it branches from, after the stage `after`."""
    after: str = "sft"
    time_of: str | None = None
    """An arm whose time in RL this one spends on a longer SFT."""
    wide: bool = True
    """Wide search recites behind the base model's gate, so it needs a memory that was written behind that gate."""

    @property
    def needs(self) -> str | None:
        return self.time_of or self.parent


@dataclasses.dataclass(frozen=True)
class Study:
    split: Split
    seeds: tuple[int, ...]
    arms: tuple[Arm, ...]

    def only(self, names: Iterable[str]) -> Self:
        """These arms, with those that they need. An arm is listed after the one that it needs."""
        wanted: set[str | None] = set(names)
        for arm in reversed(self.arms):
            if arm.name in wanted:
                wanted.add(arm.needs)
        return dataclasses.replace(self, arms=tuple(arm for arm in self.arms if arm.name in wanted))
