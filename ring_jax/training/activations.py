"""Spares CPT the layers below the experts. They are frozen, so an example always leaves them in the same state."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.console import doing
from ring_jax.data.batch import Batch, Layout
from ring_jax.data.examples import Example
from ring_jax.data.packing import fixed_batches
from ring_jax.data.word_table import runs
from ring_jax.model.attention import Packed
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.room import host_memory
from ring_jax.settings.hardware import Hardware
from ring_jax.training.step import BatchSource


@functools.partial(jax.jit, static_argnames="sealed")
def _lower(model: Decoder, batch: Batch, sealed: bool) -> Array:
    def of(one: Batch) -> Array:
        view = Packed(one.segment_ids, one.is_context, sealed, one.shared_prefix, one.longest)
        return model.below_experts(one.tokens, one.positions, view)[0]

    return jax.lax.map(of, batch)


def _examples(batch: Batch) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    """What identifies each example of a batch, the template's opening included; its first place; and its length.

    Positions are counted through the whole batch.
    """
    tokens, segment_ids, is_context = jax.device_get((batch.tokens, batch.segment_ids, batch.is_context))
    starts = np.flatnonzero(np.diff(segment_ids, prepend=-1))
    lengths, real = np.diff(starts, append=tokens.size), segment_ids.ravel()[starts] > 0
    starts, lengths, text = starts[real], lengths[real], (2 * tokens + is_context).tobytes()
    spans = zip((tokens.itemsize * starts).tolist(), (tokens.itemsize * (starts + lengths)).tolist(), strict=True)
    return [text[start:end] for start, end in spans], starts, lengths


class CachedBelowExperts:
    """Adds those states to another source's batches. `examples` must hold all that the source can draw.

    They are all computed at the first draw, in a fixed packing, so that a resumed run rounds them alike.
    """

    def __init__(self, source: BatchSource, examples: Sequence[Example], layout: Layout, sealed: bool) -> None:
        self._source, self._examples, self._layout, self._sealed = source, examples, layout, sealed
        self._states = np.zeros(0)
        """A row of zeros, for padding, and then one for each token."""
        self._first_rows: dict[bytes, int] = {}
        self.get_state, self.set_state = source.get_state, source.set_state

    def draw(self, model: Decoder) -> tuple[list[Batch], dict[str, Any]]:
        batches, logs = self._source.draw(model)
        return [self.completed(batch, model) for batch in batches], logs

    def completed(self, batch: Batch, model: Decoder) -> Batch:
        if not self._first_rows:
            self._fill(model)
        keys, starts, lengths = _examples(batch)
        rows = np.zeros(batch.tokens.shape, int)
        rows.flat[runs(starts, lengths)] = runs(np.array([self._first_rows[key] for key in keys], int), lengths)
        return batch.replace(below_experts=jax.device_put(self._states.take(rows, axis=0), batch.tokens.sharding))

    def _fill(self, model: Decoder) -> None:
        most = len(self._layout.opening) + sum(len(example["tokens"]) for example in self._examples)
        self._states, used = np.zeros((1 + most, model.arch.embed), model.execution.dtype), 1
        started = ((batch, _lower(model, batch, self._sealed)) for batch in fixed_batches(self._examples, self._layout))
        with doing("running the corpus through the layers below the experts", most, "tokens") as work:
            # The next batch has always been started, so that the devices work while the host copies.
            for (batch, hidden), _ in itertools.pairwise(itertools.chain[Any](started, [None])):
                flat, (keys, starts, lengths) = np.asarray(hidden).reshape(-1, model.arch.embed), _examples(batch)
                for key, start, length in zip(keys, starts.tolist(), lengths.tolist(), strict=True):
                    if self._first_rows.setdefault(key, used) == used:
                        self._states[used : used + length] = flat[start : start + length]
                        work.done = used = used + length


def cache_tokens(hardware: Hardware, model: Decoder) -> int:
    """There is no cache on several hosts, or where every layer has experts."""
    token_bytes = model.arch.embed * np.dtype(model.execution.dtype).itemsize
    room = host_memory() / 4 if hardware.cache_megabytes is None else hardware.cache_megabytes * 10**6
    return 0 if model.lower is None or jax.process_count() > 1 else int(room // token_bytes)
