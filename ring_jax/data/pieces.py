"""CPT's examples in an addressed run: each piece of each unit, with its address."""

import functools
from collections.abc import Sequence

import numpy as np

from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory, unit_tokens
from ring_jax.data.examples import Example

_UNITS_KEPT = 2**15


class Pieces(Sequence[Example]):
    """An example's `address` is its piece's number plus one, so that 0 can mean none."""

    def __init__(self, units: Sequence[Unit], chat: Chat, directory: Directory) -> None:
        self._units, self._directory = units, directory
        self._tokens = functools.lru_cache(_UNITS_KEPT)(lambda unit: unit_tokens(chat, units[unit]))

    def __len__(self) -> int:
        return len(self._directory.owners)

    def __getitem__(self, piece: int) -> Example:  # type: ignore[override]
        directory = self._directory
        unit, span = int(directory.owners[piece]), directory.span(piece)
        targets = np.array(self._tokens(unit)[span.start : span.stop], np.int32)
        return {
            "tokens": np.concatenate([directory.prompt[-1:], targets[:-1]]),
            "targets": targets,
            "weights": np.ones(len(targets), np.float32),
            "is_context": np.zeros_like(targets),
            "route": np.full_like(targets, directory.experts[unit]),
            "address": np.full_like(targets, piece + 1),
        }

    def __repr__(self) -> str:  # Grain compares this on restore.
        return f"Pieces({self._units!r})"


def unaddressed(example: Example) -> Example:
    return example | {"address": np.zeros_like(example["tokens"])}
