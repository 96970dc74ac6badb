"""Every setting, as one frozen value."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from ring_jax.errors import require
from ring_jax.settings.answering import Search
from ring_jax.settings.data import DataSettings, Endpoint, Teacher
from ring_jax.settings.default_recipe import Addressing, Priming, Reading
from ring_jax.settings.experts import Experts
from ring_jax.settings.hardware import Hardware
from ring_jax.settings.structuring import structured
from ring_jax.settings.training import CPT, RL, SFT, Checkpointing

# The sections that a resumed run may change.
_NOT_THE_EXPERIMENT = ("hardware", "checkpointing", "search", "scorecard_questions")


@dataclasses.dataclass(frozen=True)
class Settings:
    recipe: Literal["default", "paper"] = "default"
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    teacher: Teacher = dataclasses.field(default_factory=Teacher)
    experts: Experts = dataclasses.field(default_factory=Experts)
    cpt: CPT = dataclasses.field(default_factory=CPT)
    sft: SFT = dataclasses.field(default_factory=SFT)
    rl: RL = dataclasses.field(default_factory=RL)
    judge: Endpoint | None = None
    """A model that judges answers, in place of the normalised match."""
    seed: int = 0
    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    checkpointing: Checkpointing = dataclasses.field(default_factory=Checkpointing)
    search: Search = dataclasses.field(default_factory=Search)
    scorecard_questions: int = 16
    addressing: Addressing = dataclasses.field(default_factory=Addressing)
    reading: Reading = dataclasses.field(default_factory=Reading)
    priming: Priming = dataclasses.field(default_factory=Priming)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**24, f"Settings.seed must be from 0 to {2**24 - 1}.")
        require(self.scorecard_questions >= 0, "Settings.scorecard_questions must not be negative.")

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From nested dictionaries, such as `{"cpt": {"epochs": 8}}`. What is left out keeps its default."""
        return structured(cls, values)

    def experiment(self) -> dict[str, Any]:
        return {name: value for name, value in self.to_dict().items() if name not in _NOT_THE_EXPERIMENT}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        return self.from_dict(merged(self.to_dict(), changes))


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new
