"""Tells which pieces would be recited word for word, from one pass in place of one for each token.

A greedy recital writes a piece if and only if each of its tokens leads, given the right ones before it. Rounding
moves every logit a little, so a piece counts as learned only once its least lead is `SAFE_MARGIN`.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from ring_jax.console import doing
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import pack
from ring_jax.data.streams import Streams
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.training.losses import forward

Completion = Callable[[Batch, Decoder], Batch]
"""Adds what has been cached for a batch."""

SAFE_MARGIN = 1.0
"""In logits. A run may be trained in bfloat16 and asked in float32, or the other way round."""


@jax.jit
def _margins(model: Decoder, batch: Batch) -> Float[Array, "microbatch row length"]:
    def of(one: Batch) -> Array:
        assert model.address_table is not None
        hidden = forward(model, one, Routing.RECITE_BY_ROW)[0]
        return model.margins_among(model.address_table.vocabulary[...], hidden, one.targets, one.weights > 0)

    return jax.lax.map(of, batch)


def least_margins(
    model: Decoder, streams: Streams, pieces: Sequence[int], layout: Layout, completed: Completion
) -> Float[np.ndarray, " piece"]:
    """For each piece, the least by which one of its tokens leads all others. Below 0, another token leads."""
    directory, numbers = streams.directory, np.array(pieces, int)
    assert directory is not None
    experts = directory.experts[directory.owners[numbers]]
    rows = itertools.chain.from_iterable(
        pack([streams.pieces[piece] for piece in numbers[experts == expert]], layout) for expert in np.unique(experts)
    )
    least = np.full(1 + len(streams.pieces), np.inf, np.float32)  # By address.
    with doing("checking what is recited", len(numbers), "pieces") as work:
        while some := list(itertools.islice(rows, layout.rows)):
            margins = to_numpy(_margins(model, completed(layout.assemble(dict(enumerate(some))), model)))
            own = margins.reshape(-1, layout.length)[: len(some), len(layout.opening) :]
            np.minimum.at(least, np.stack([row["address"] for row in some]), own)
            work.done += sum(len(np.unique(row["address"][row["address"] > 0])) for row in some)
    return least[numbers + 1]
