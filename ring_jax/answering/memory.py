"""Knowledge Experts that were trained together, with all that is needed to ask them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ring_jax.answering.records import Candidate
from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.key_table import KeyTable
from ring_jax.data.shape import UnitShape
from ring_jax.model.adapter import Adapter
from ring_jax.model.address_table import AddressTable
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import Rows, merged
from ring_jax.model.query_encoder import QueryEncoder
from ring_jax.run.primer import Primer


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    model: Decoder
    chat: Chat
    catalog: Catalogs
    shape: UnitShape
    batch: int
    """How many sequences are decoded at once."""
    address_table: AddressTable | None = None
    directory: Directory | None = None
    """None in the paper's recipe, as are the addresses, the keys, the primer, the encoder and the adapter."""
    shared_rows: Rows | None = None
    """Router rows that tell its experts from those of earlier memories."""
    table: KeyTable | None = None
    primer: Primer | None = None
    encoder: QueryEncoder | None = None
    adapter: Adapter | None = None
    """It and the encoder are the primer's, or what the run's own training has made of those."""


class Memories:
    """Experts are numbered through the memories in order, from 1."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self.memories, first = tuple(memories), memories[0]
        self.chat, self.catalog, self.batch = first.chat, first.catalog, first.batch
        self.shape = UnitShape.covering([memory.shape for memory in memories])
        self.base = first.model
        """Any of the models would do, since they share their Basic Expert."""

    @functools.cached_property
    def model(self) -> Decoder:
        """Every expert behind one router. With several memories, it holds a second copy of the experts."""
        return merged([memory.model for memory in self.memories], [memory.shared_rows for memory in self.memories])

    @property
    def experts_before(self) -> list[int]:
        """For each memory, how many Knowledge Experts the earlier ones have."""
        return np.cumsum([0, *(memory.model.experts.count for memory in self.memories[:-1])]).tolist()

    def memory_of(self, expert: int) -> tuple[Memory, int]:
        """The memory that has this expert, and how many come before its own."""
        return [pair for pair in zip(self.memories, self.experts_before, strict=True) if pair[1] < max(expert, 1)][-1]

    def candidate(self, memory: int, row: int, score: float = 0.0) -> Candidate:
        directory = self.memories[memory].directory
        assert directory is not None
        return Candidate(self.experts_before[memory] + int(directory.experts[row]), row, score)
