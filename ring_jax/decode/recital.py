"""Writes out pieces of units from their addresses, all at once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ring_jax.data.directory import Directory
from ring_jax.decode.prefill import Prompts, padded_rows
from ring_jax.decode.sampler import Decoding, Rows, Rules
from ring_jax.model.address_table import AddressTable
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import batch_shards, put_rows, round_up

_FEWEST_ROWS, _TOKENS_BETWEEN_LOOKS = 8, 3
_STEADY_ON_AN_ACCELERATOR, _STEADY_ON_A_CPU = (128,), (8, 16, 24, 48)


@jax.jit
def _take(table: Array, rows: Array) -> Array:
    return table[rows]


@dataclasses.dataclass(frozen=True)
class RecitalBatch:
    """All that a recital is given of each piece."""

    prompts: Int[np.ndarray, "piece length"]
    routes: Int[np.ndarray, "piece length"]
    addresses: Float[np.ndarray, "piece embed"]
    lengths: Int[np.ndarray, " piece"]
    allowed: Bool[np.ndarray, "piece vocab"]

    @classmethod
    def of(
        cls, index: AddressTable, directory: Directory, pieces: Sequence[int], vocab: int, experts_before: int = 0
    ) -> Self:
        count, wanted = len(pieces), np.zeros(max(128, 1 << (len(pieces) - 1).bit_length()), np.int32)
        wanted[:count] = pieces
        routes = np.repeat(directory.experts[directory.owners[wanted[:count]], None], len(directory.prompt), axis=1)
        return cls(
            np.broadcast_to(directory.prompt, routes.shape),
            routes + experts_before,
            to_numpy(_take(index.addresses[...], wanted))[:count],
            np.array([len(directory.span(piece)) for piece in pieces], np.int32),
            directory.allowed(pieces, vocab),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Their prompts must be of one length."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def steady_rows(model: Decoder) -> list[int]:
    """The sizes that a steady model pads a recital to. An accelerator gets one, so that it always rounds alike."""
    sizes = _STEADY_ON_AN_ACCELERATOR if model.backend.pads_cheaply else _STEADY_ON_A_CPU
    return [round_up(size, batch_shards(model.execution.mesh)) for size in sizes if model.execution.steady]


def recite(
    model: Decoder, cues: RecitalBatch, piece_tokens: int, watch: Callable[[list[list[int]]], None] | None = None
) -> list[list[int]]:
    """Greedy and free: each token follows from those that the model itself wrote before it."""
    mesh, count = model.execution.mesh, len(cues.lengths)
    batch = next((rows for rows in steady_rows(model) if rows >= count), padded_rows(max(count, _FEWEST_ROWS), mesh))
    batch = batch if model.backend.pads_cheaply else min(batch, round_up(count, 3 * _FEWEST_ROWS))

    def placed(array: np.ndarray) -> Array:
        return put_rows(np.pad(array, [(0, batch - count)] + [(0, 0)] * (array.ndim - 1), "edge"), mesh)

    rows = Rows(
        Prompts(placed(cues.prompts), placed(np.ones(cues.prompts.shape, bool))),
        route=placed(np.pad(cues.routes, ((0, 0), (0, piece_tokens)), "edge")),
        limit=placed(cues.lengths),
        allowed=placed(cues.allowed),
        address=placed(cues.addresses),
    )
    rules = Rules(np.zeros(0, np.int32), routing=Routing.RECITE)
    for written in Decoding(model, rows, rules, _TOKENS_BETWEEN_LOOKS if watch else None):
        if watch:
            watch(written[:count])
    return written[:count]
