"""What a recipe's file provides."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ring_jax.answering.library import Library
from ring_jax.answering.records import Answer, Passage, Query, Watch
from ring_jax.answering.routing_picture import RoutingPicture
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.data.streams import Streams
from ring_jax.evaluation.judges import Judge
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.devices import Placement
from ring_jax.recipes.sizes import CorpusSize
from ring_jax.run.folder import RunFolder
from ring_jax.run.primer import Primer
from ring_jax.settings import Settings
from ring_jax.settings.answering import Search
from ring_jax.settings.experts import Experts
from ring_jax.training.step import Objective, Stage


@dataclasses.dataclass(frozen=True)
class Work:
    """What a run's stages are built from."""

    folder: RunFolder
    base: Base
    model: Decoder
    placement: Placement
    streams: Streams
    settings: Settings
    """Resolved, and not yet filled in."""
    judge: Judge
    requests: Sequence[Instruction] = ()
    primer: Primer | None = None
    """If not the usual one."""
    keyed_as: RunFolder | None = None
    """A parent whose SFT is inherited."""
    continues: bool = False
    """Whether the experts have been trained before."""


class Stages(Protocol):
    def adjusted(self, settings: Settings) -> Settings:
        """With what depends on the base model's weights, before the rest is filled in."""

    def begin(self) -> None:
        """Readies the model for a new run's first step."""

    def builders(self, filled: Settings) -> Mapping[str, Callable[[], Stage]]:
        """For "cpt", "sft" and "rl"."""

    def trained(self) -> dict[str, Any]:
        """The fields of a `Memory` that only this recipe has."""


class Recipe(Protocol):
    HAS_PRIMER: bool
    HAS_SINGLE_PASS: bool
    PACKED: tuple[str, ...]
    """The stages whose batches are rows of packed examples."""

    def resolved(self, settings: Settings) -> Settings: ...

    def experts_for(self, settings: Settings, arch: Architecture, tokens: int) -> Experts: ...

    def directory(self, data: Prepared, chat: Chat, settings: Settings, arch: Architecture) -> Directory | None: ...

    def unit_shape(self, data: Prepared, chat: Chat, directory: Directory | None) -> UnitShape: ...

    def with_shapes(self, settings: Settings, arch: Architecture, size: CorpusSize, execution: Execution) -> Settings:
        """Batch shapes and learning rates."""

    def with_steps(self, settings: Settings, streams: Streams, general: Sequence[Instruction]) -> Settings:
        """Steps, from epochs. The shapes must have been filled in."""

    def objective(self, settings: Settings, stage: str) -> Objective:
        """Of a stage that is `PACKED`."""

    def step_flops(self, settings: Settings, arch: Architecture, stage: str, streams: Streams | None) -> int: ...

    def stages(self, work: Work) -> Stages: ...

    def answers(self, library: Library, queries: Sequence[Query], search: Search, watch: Watch | None) -> list[Answer]:
        """One whose text is empty is left for the base model to write."""

    def passages(self, library: Library, queries: Sequence[Query], search: Search, top: int) -> list[list[Passage]]: ...

    def warm(self, library: Library, search: Search) -> None:
        """Compiles what answering will run."""

    def explain(self, library: Library, answer: Answer, search: Search, names: Sequence[str]) -> RoutingPicture: ...
