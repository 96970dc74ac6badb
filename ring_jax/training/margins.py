"""Tells which pieces would be recited word for word, from one pass in place of one for each token.

A greedy recital writes a piece if and only if each of its tokens leads, given the right ones before it. A pass over
packed pieces rounds differently from a recital, so it settles only those whose least margin is clear.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ring_jax.data.batch import Batch, Layout
from ring_jax.data.packing import pack
from ring_jax.data.streams import Streams
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.platform.hosts import to_numpy
from ring_jax.training.losses import forward

Completion = Callable[[Batch, Decoder], Batch]
"""Adds what has been cached for a batch."""


def clear_margin(model: Decoder) -> float:
    """In logits. It is several times what rounding changes. An accelerator multiplies float32 in fewer bits."""
    exact = model.execution.dtype == jnp.float32 and jax.default_backend() == "cpu"
    return 0.01 if exact else 1.0


@functools.partial(jax.jit, static_argnames="routing")
def _margins(model: Decoder, batch: Batch, routing: Routing) -> Float[Array, "microbatch row length"]:
    def of(one: Batch) -> Array:
        assert model.index is not None
        hidden = forward(model, one, routing)[0]
        return model.margins_among(model.index.vocabulary[...], hidden, one.targets, one.weights > 0)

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
    routing = Routing.RECITE_BY_ROW if directory.by_row else Routing.RECITE
    least = np.full(1 + len(streams.pieces), np.inf, np.float32)  # By address.
    while some := list(itertools.islice(rows, layout.rows)):
        margins = to_numpy(_margins(model, completed(layout.assemble(dict(enumerate(some))), model), routing))
        own = margins.reshape(-1, layout.length)[: len(some), len(layout.opening) :]
        np.minimum.at(least, np.stack([row["address"] for row in some]), own)
    return least[numbers + 1]
