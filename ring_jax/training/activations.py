"""Spares CPT the layers below the experts. They are frozen, so an example always leaves them in the same state."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.console import doing
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.examples import Example
from ring_jax.data.packing import fixed_batches
from ring_jax.model.attention import Packed
from ring_jax.model.decoder import Decoder
from ring_jax.training.step import BatchSource


@functools.partial(jax.jit, static_argnames="sealed")
def _lower(model: Decoder, batch: Batch, sealed: bool) -> Array:
    def of(one: Batch) -> Array:
        view = Packed(one.segment_ids, one.is_context, sealed, one.shared_prefix)
        return model.below_experts(one.tokens, one.positions, view)[0]

    return jax.lax.map(of, batch)


def _examples(batch: Batch) -> Iterator[tuple[bytes, tuple[Any, ...]]]:
    """What identifies each example of a batch, the template's opening included, and where it lies."""
    tokens, segment_ids, is_context = jax.device_get((batch.tokens, batch.segment_ids, batch.is_context))
    for row in np.ndindex(tokens.shape[:-1]):
        for segment in np.unique(segment_ids[row][segment_ids[row] > 0]):
            place = (*row, segment_ids[row] == segment)
            yield (2 * tokens[place] + is_context[place]).tobytes(), place


class CachedBelowExperts:
    """Adds those states to another source's batches. `examples` must hold all that the source can draw.

    They are all computed at the first draw, in a fixed packing, so that a resumed run rounds them alike.
    """

    def __init__(self, source: BatchSource, examples: Sequence[Example], layout: Layout, sealed: bool) -> None:
        self._source, self._examples, self._layout, self._sealed = source, examples, layout, sealed
        self._states: dict[bytes, np.ndarray] = {}
        self.get_state, self.set_state = source.get_state, source.set_state

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        if not self._states:
            doing("running the corpus through the layers below the experts")
            for batch in fixed_batches(self._examples, self._layout):
                hidden = np.asarray(_lower(model, batch, self._sealed))
                self._states = {key: hidden[place] for key, place in _examples(batch)} | self._states
        batches, logs = self._source.draw(model)
        return [self._completed(batch, model) for batch in batches], logs

    def _completed(self, batch: Batch, model: Decoder) -> Batch:
        hidden = np.zeros((*batch.tokens.shape, model.arch.embed), model.execution.dtype)
        for key, place in _examples(batch):
            hidden[place] = self._states[key]
        return batch.replace(below_experts=jax.device_put(hidden, batch.tokens.sharding))
