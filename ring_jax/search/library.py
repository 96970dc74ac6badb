"""One or more memories that answer as one."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ring_jax.console import counted
from ring_jax.data.shape import UnitShape
from ring_jax.decode.prefill import chunked
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import merged
from ring_jax.model.reader import Sight
from ring_jax.search.memory import Memory
from ring_jax.search.reading import Request, ShowTexts, respond
from ring_jax.search.records import Way
from ring_jax.search.sights import Page, Pair, sights


class Library:
    """Experts are numbered through the memories in order, from 1."""

    def __init__(self, memories: Sequence[Memory]) -> None:
        self.memories, first = tuple(memories), memories[0]
        self.chat, self.catalog, self.batch = first.chat, first.catalog, first.batch
        self.shape = UnitShape.covering([memory.shape for memory in memories])
        self.base = first.model
        """Any of the models would do, since they share their Basic Expert."""
        self.reader = next((memory.reader for memory in memories if memory.reader is not None), None)
        """The oldest, so that adding a corpus does not change how the others are read."""
        self.way: Way | None = None
        """Finds the candidates in place of the memories, for a comparison."""

    @functools.cached_property
    def model(self) -> Decoder:
        """Every expert behind one router. With several memories, it holds a second copy of the experts."""
        return merged([memory.model for memory in self.memories], [memory.shared_rows for memory in self.memories])

    @property
    def experts_before(self) -> list[int]:
        """For each memory, how many Knowledge Experts the earlier ones have."""
        return np.cumsum([0, *(memory.model.experts.count for memory in self.memories[:-1])]).tolist()

    @property
    def has_single_pass(self) -> bool:
        return all(memory.has_single_pass for memory in self.memories)

    def memory_of(self, expert: int) -> tuple[Memory, int]:
        """The memory that has this expert, and how many come before its own."""
        return [pair for pair in zip(self.memories, self.experts_before, strict=True) if pair[1] < max(expert, 1)][-1]

    def sights(self, pairs: Iterable[Pair]) -> Mapping[Pair, tuple[Page, Sight]]:
        return sights(self.base, self.chat, pairs)

    def respond(self, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None) -> list[str]:
        """The Basic Expert's responses, which are the base model's. Requests of like length share a batch."""
        responses: dict[Request, tuple[str, bool]] = {}
        batches = chunked(sorted(dict.fromkeys(requests), key=lambda request: len(request.text)), self.batch)
        for some in counted(batches, "writing responses", "batches"):
            responses.update(zip(some, respond(self.base, self.chat, some, max_tokens, watch), strict=True))
        return [responses[request][0] for request in requests]
