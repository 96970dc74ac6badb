"""Every setting, as one frozen value."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from ring_jax.config.hardware import Hardware
from ring_jax.config.structuring import structured
from ring_jax.corpus.prepare import DataSettings
from ring_jax.errors import require
from ring_jax.model.config import Experts
from ring_jax.scoring.endpoint import Endpoint
from ring_jax.search.settings import Search
from ring_jax.training.loop import Checkpointing
from ring_jax.training.settings import CPT, RL, SFT, Addressing, Priming, Reading

# The sections that a resumed run may change.
_NOT_THE_EXPERIMENT = ("hardware", "checkpointing", "search", "scorecard_questions")
_WHEN_NOT_STORED = {
    "data": {"by_structure": False},
    "addressing": {"enabled": False, "single_pass": True},
    "sft": {"basic_questions": False, "router_margin": 0.0, "decision_margin": 0.0},
    "rl": {"hold_route": False},
    "search": {"hold_route": False, "copy_bonus": 0.0},
}


@dataclasses.dataclass(frozen=True)
class Teacher:
    """Who writes questions for the units that have none. Rule-made probes cover whatever a teacher leaves."""

    kind: Literal["probes", "base", "endpoint"] = "probes"
    questions_per_unit: int = 3
    endpoint: Endpoint | None = None

    def __post_init__(self) -> None:
        require(
            (self.kind == "endpoint") == (self.endpoint is not None),
            "Teacher.kind = 'endpoint' and the bindings teacher/Endpoint.url and .model go together. Set all or none.",
        )


@dataclasses.dataclass(frozen=True)
class Settings:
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

    @property
    def trains_adapter(self) -> bool:
        return self.addressing.alone and self.reading.enabled

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From nested dictionaries, such as `{"cpt": {"epochs": 8}}`. What is left out keeps its default."""
        return structured(cls, values)

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """From a run's manifest. A run that is older than a setting goes on as it did without it."""
        return cls.from_dict(_merged(_WHEN_NOT_STORED, values))

    def experiment(self) -> dict[str, Any]:
        return {name: value for name, value in self.to_dict().items() if name not in _NOT_THE_EXPERIMENT}

    def updated(self, changes: Mapping[str, Any]) -> Self:
        return self.from_dict(_merged(self.to_dict(), changes))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
