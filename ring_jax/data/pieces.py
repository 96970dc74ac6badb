"""CPT's examples in an addressed run: each piece of each unit, with its address."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory, unit_tokens
from ring_jax.data.examples import Example


class Pieces(Sequence[Example]):
    """An example's `address` is its piece's number plus one, so that 0 can mean none.

    A unit is tokenised once, when it is first needed. All the tokens take far less room than their addresses do.
    """

    def __init__(self, units: Sequence[Unit], chat: Chat, directory: Directory) -> None:
        self._units, self._chat, self._directory = units, chat, directory
        # Each row is the prompt's last token and then a piece.
        self._tokens = np.zeros((len(self), 1 + directory.piece_tokens), np.int32)
        self._lengths = np.zeros(len(self), np.int32)

    def __len__(self) -> int:
        return len(self._directory.owners)

    def __getitem__(self, piece: int) -> Example:  # type: ignore[override]
        unit = self._directory.owners[piece]
        if not self._lengths[piece]:
            self._read(int(unit))
        length = int(self._lengths[piece])
        return {
            "tokens": self._tokens[piece, :length],
            "targets": self._tokens[piece, 1 : length + 1],
            "weights": _filled(length, 1, np.float32),
            "is_context": _filled(length, 0, np.int32),
            "route": _filled(length, self._directory.experts[unit], np.int32),
            "address": np.full(length, piece + 1, np.int32),
        }

    def _read(self, unit: int) -> None:
        directory, tokens = self._directory, unit_tokens(self._chat, self._units[unit])
        for piece in directory.pieces_of(unit):
            span = directory.span(piece)
            own = tokens[span.start : span.stop]
            self._tokens[piece, : 1 + len(own)] = [directory.prompt[-1], *own]
            self._lengths[piece] = len(own)  # Last, since another thread may be looking.

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self._units, self._chat, self._directory)


@functools.lru_cache(4096)
def _filled(length: int, value: int, dtype: type) -> np.ndarray:
    """Examples share it, so it cannot be written to."""
    array: np.ndarray = np.full(length, value, dtype)
    array.flags.writeable = False
    return array
