"""Several memories that answer as one."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ring_jax.data.shape import UnitShape
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import Rows, merged
from ring_jax.search.recall import Memory, Recollection


class Library:
    """Each is asked apart, with the router that it was trained with.

    An expert learned to continue its own states, so a passage is garbled if a few of its tokens go to another.
    """

    def __init__(self, memories: Sequence[Memory], rows: Sequence[Rows | None]) -> None:
        self.memories, self._rows = memories, rows
        first = memories[0]
        self.chat, self.catalog, self.batch, self.respond = first.chat, first.catalog, first.batch, first.respond
        self.shape = UnitShape.covering([memory.shape for memory in memories])

    @functools.cached_property
    def model(self) -> Decoder:
        """Every expert behind one router, for `logits` and for export. It holds a second copy of the experts."""
        return merged([memory.model for memory in self.memories], self._rows)

    def search_probabilities(self, prompts: Sequence[list[int]]) -> np.ndarray:
        return np.max([memory.search_probabilities(prompts) for memory in self.memories], axis=0)

    def recall(self, prompts: Sequence[list[int]], width: int) -> list[list[Recollection]]:
        pooled: list[list[Recollection]] = [[] for _ in prompts]
        for memory, before in zip(self.memories, self.experts_before, strict=True):
            for pool, recalled in zip(pooled, memory.recall(prompts, width), strict=True):
                pool += [dataclasses.replace(found, expert=before + found.expert) for found in recalled]
        return pooled

    @property
    def experts_before(self) -> list[int]:
        """For each memory, how many Knowledge Experts the earlier ones have."""
        return np.cumsum([0, *(memory.model.experts.count for memory in self.memories[:-1])]).tolist()


def memory_of(memory: Memory | Library, expert: int) -> tuple[Memory, int]:
    """The memory that has this expert, and how many come before its own."""
    if not isinstance(memory, Library):
        return memory, 0
    return [pair for pair in zip(memory.memories, memory.experts_before, strict=True) if pair[1] < max(expert, 1)][-1]
