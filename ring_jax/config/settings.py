"""Every setting, as one frozen value."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Self

from ring_jax.config.hardware import Hardware
from ring_jax.corpus.prepare import DataSettings
from ring_jax.errors import RingError, require
from ring_jax.model.config import Experts
from ring_jax.scoring.endpoint import Endpoint
from ring_jax.search.settings import Search
from ring_jax.training.loop import Checkpointing
from ring_jax.training.settings import CPT, RL, SFT, Addressing, Reading

# The sections that a resumed run may change.
_NOT_THE_EXPERIMENT = ("hardware", "checkpointing", "search", "scorecard_questions")
_WHEN_NOT_STORED = {
    "data": {"whole_code": False},
    "addressing": {"enabled": False, "single_pass": True},
    "sft": {"basic_questions": False, "router_margin": 0.0, "decision_margin": 0.0},
    "rl": {"hold_route": False},
    "search": {"hold_route": False, "copy_bonus": 0.0, "whole_words": False},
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

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**24, f"Settings.seed must be from 0 to {2**24 - 1}.")
        require(self.scorecard_questions >= 0, "Settings.scorecard_questions must not be negative.")

    @property
    def trains_reader(self) -> bool:
        return self.addressing.alone and self.reading.enabled and self.sft.steps != 0

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From nested dictionaries, such as `{"cpt": {"epochs": 8}}`. What is left out keeps its default."""
        return convert(cls, values, cls.__name__)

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


def convert(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type `kind`, so that a wrong type fails now and not an hour into training."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Every union here is `X | None`.
        return None if value is None else convert(arguments[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        hints, name = typing.get_type_hints(kind), kind.__name__
        for field in value:
            require(field in hints, f"{name} has no setting {field!r}. It has: {', '.join(hints)}.")
        for needed in dataclasses.fields(kind):
            optional = needed.default is not dataclasses.MISSING or needed.default_factory is not dataclasses.MISSING
            require(optional or needed.name in value, f"{name}.{needed.name} must be set too.")
        return kind(**{field: convert(hints[field], item, f"{name}.{field}") for field, item in value.items()})
    if origin is tuple and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(convert(one, item, where) for one, item in zip(kinds, value, strict=True))
    if origin is dict and isinstance(value, Mapping):
        return {convert(arguments[0], key, where): convert(arguments[1], item, where) for key, item in value.items()}
    if (origin is Literal and value in arguments) or type(value) is kind or (kind is float and type(value) is int):
        return value
    expected = f"one of {arguments}" if origin is Literal else f"of type {kind if origin else kind.__name__}"
    raise RingError(f"{where} must be {expected}, not {value!r}.")
