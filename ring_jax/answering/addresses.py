"""Addressed memories: the finder names units, and their addresses recite them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ring_jax.answering.find import ByKeys
from ring_jax.answering.memory import Memories
from ring_jax.answering.records import Candidate, Glimpse, Query
from ring_jax.corpus.records import Unit
from ring_jax.data.directory import Directory, unit_from
from ring_jax.decode.prefill import chunked
from ring_jax.decode.recital import RecitalBatch, recite, steady_rows
from ring_jax.model.address_table import AddressTable
from ring_jax.settings.answering import Search


class ByAddress:
    """All the memories share one recital."""

    def __init__(self, library: Memories) -> None:
        self._library = library
        self._parts: list[tuple[AddressTable, Directory, int]] = []
        for memory, before in zip(library.memories, library.experts_before, strict=True):
            if memory.address_table is not None and memory.directory is not None:  # Before training it has none.
                self._parts.append((memory.address_table, memory.directory, before))

    @functools.cached_property
    def _by_keys(self) -> ByKeys:
        return ByKeys(self._library)

    def find(self, queries: Sequence[Query], search: Search) -> list[list[Candidate]]:
        return self._by_keys.find(queries, search)

    def neighbours(self, candidate: Candidate, steps: Sequence[int] = (-1, 1)) -> list[Candidate]:
        _, directory, before = self._parts[self._library.memories.index(self._library.memory_of(candidate.expert)[0])]
        assert isinstance(candidate.cue, int)
        rows = (candidate.cue + step for step in steps)
        near = (row for row in rows if 0 <= row < len(directory.opens) and not directory.opens[max(row, candidate.cue)])
        return [Candidate(before + int(directory.experts[row]), row) for row in near]

    def recite(self, candidates: Sequence[Candidate], glimpse: Glimpse | None = None) -> list[Unit]:
        library, wanted = self._library, []
        for one in sorted(candidates, key=lambda one: one.expert):
            part = library.memories.index(library.memory_of(one.expert)[0])
            assert isinstance(one.cue, int)
            wanted += [(part, piece, one) for piece in self._parts[part][1].pieces_of(one.cue)]
        tokens: dict[Candidate, list[int]] = {one: [] for one in candidates}

        def show(owners: list[Candidate], written: list[list[int]]) -> None:
            if glimpse and candidates[0] in owners and not tokens[candidates[0]]:
                glimpse(library.chat.decode(written[owners.index(candidates[0])]).replace("\n", ": ", 1))

        # Memories that were trained with other prompts or pieces cannot share a batch.
        for (_, length), alike in itertools.groupby(wanted, lambda one: self._form(one[0])):
            for some in chunked([*alike], max(steady_rows(library.base), default=2 * library.batch)):
                by_part, owners = itertools.groupby(some, lambda one: one[0]), [one for _, _, one in some]
                cues = RecitalBatch.joined([self._cues(part, [piece for _, piece, _ in own]) for part, own in by_part])
                watch = functools.partial(show, owners) if glimpse else None
                for one, written in zip(owners, recite(library.model, cues, length, watch), strict=True):
                    tokens[one] += written
        return [unit_from(library.chat, tokens[one]) for one in candidates]

    def compile_recitals(self) -> None:
        """Of every size that a steady model can be asked for."""
        for part in range(len(self._parts)):
            for rows in steady_rows(self._library.base):
                cues = dataclasses.replace(self._cues(part, [0] * rows), lengths=np.full(rows, 2, np.int32))
                recite(self._library.model, cues, self._form(part)[1])

    def _form(self, part: int) -> tuple[int, int]:
        return len(self._parts[part][1].prompt), self._parts[part][1].piece_tokens

    def _cues(self, part: int, pieces: Sequence[int]) -> RecitalBatch:
        index, directory, before = self._parts[part]
        return RecitalBatch.of(index, directory, pieces, self._library.base.arch.vocab, before)
