"""Runs passages through the frozen base model once, and then any number of questions and answers after them."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ring_jax.decode.prefill import Prefilled, Prompts, prefill
from ring_jax.decode.sampler import Rows, Rules, SamplerState, advance, after_prefill
from ring_jax.model.attention import Cache, Prefix
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import batch_shards, constrain, put_rows, round_up

_LONGEST_PACKED_ROW, _STRIDE = 640, 64


def encode(model: Decoder, passages: Sequence[Sequence[int]], rows: Sequence[int], slots: int) -> Prefix:
    """Row i of the prefix is the passage numbered `rows[i]`. None may be longer than `slots`."""
    mesh, lengths = model.execution.mesh, np.array([*map(len, passages)], np.int32)
    if model.backend.pads_cheaply:  # One shape, whatever the passages.
        shape = round_up(len(rows), batch_shards(mesh)), slots
        places = np.stack([np.arange(len(passages)), np.zeros(len(passages), int)], axis=1)
    else:
        shape, places = _packed(lengths, 2 * _STRIDE if model.execution.steady else _STRIDE)
    table = np.zeros((shape[0], 3, shape[1]), np.int32)
    for number, (tokens, (row, start)) in enumerate(zip(passages, places, strict=True), 1):
        table[row, :, start : start + len(tokens)] = np.broadcast_arrays(tokens, np.arange(len(tokens)), number)
    return _encode(model, put_rows(table, mesh), places[[*rows]].astype(np.int32), lengths[[*rows]], slots)


def _packed(lengths: np.ndarray, stride: int) -> tuple[tuple[int, int], np.ndarray]:
    """A few rows of like loads, since attention computes a row's whole square; and each passage's row and start."""
    loads, places = np.zeros(-(-lengths.sum() // _LONGEST_PACKED_ROW), int), np.zeros((len(lengths), 2), int)
    for number in np.argsort(-lengths, kind="stable"):
        places[number] = loads.argmin(), loads.min()
        loads[loads.argmin()] += lengths[number]
    return (len(loads), round_up(int(loads.max()), stride)), places


@functools.partial(jax.jit, static_argnames="slots")
def _encode(
    model: Decoder, table: Int[Array, "row 3 length"], places: Int[Array, "batch 2"], lengths: Array, slots: int
) -> Prefix:
    tokens, positions, segments = jnp.unstack(table, axis=1)
    mask = jnp.tril(segments[:, None] == segments[..., None])
    cache = Cache.empty(model.arch, model.execution, *tokens.shape).replace(mask=mask)
    cache = model(tokens, positions, cache, Routing.BASIC)[2]

    def cut(stack: Array, axis: int) -> Array:
        """What follows a passage in its row comes along, and is masked."""
        padded = jnp.pad(stack, [(0, slots if i == axis + 1 else 0) for i in range(stack.ndim)])
        windows = jax.vmap(lambda at: jax.lax.dynamic_slice_in_dim(padded[:, at[0]], at[1], slots, axis), out_axes=1)
        return constrain(windows(places), model.execution.mesh, None, "batch", "heads", None, None)

    return Prefix(cut(cache.keys, 3), cut(cache.values, 2), lengths)


@jax.jit
def take(prefix: Prefix, rows: Int[Array | np.ndarray, " batch"]) -> Prefix:
    return Prefix(prefix.keys[:, rows], prefix.values[:, rows], prefix.lengths[rows])


@functools.partial(jax.jit, static_argnames="new")
def ask(model: Decoder, prefix: Prefix, prompts: Prompts, markers: Array, new: int) -> tuple[Prefilled, Array]:
    """Runs a prompt after each passage, with room for `new` tokens. Also gives the logits of the `markers`."""
    filled = prefill(model, prompts, new, Routing.BASIC, None, prefix=prefix)
    return filled, filled.logits[:, markers]


@functools.partial(jax.jit, static_argnames="new")
def _start(
    filled: Prefilled, rows: Array, first: Array, limits: Array, rules: Rules, alone: Array, new: int
) -> SamplerState:
    cache = filled.cache.replace(keys=filled.cache.keys[:, rows], values=filled.cache.values[:, rows])
    is_other = (first[:, None] >= 0) & (first[:, None] != jnp.arange(filled.logits.shape[-1]))
    taken = Prefilled(
        cache, filled.visible[rows], jnp.where(is_other, -jnp.inf, filled.logits[rows]), filled.router[rows]
    )
    given = Rows(Prompts(rows[:, None], limits[:, None] > 0), jnp.full(taken.visible.shape, BASIC), limits)
    state = after_prefill(taken, given, rules, new)
    return state.replace(done=state.done | (state.output[:, 0] == alone), log_prob=jnp.zeros(len(rows)))


def respond(
    model: Decoder, filled: Prefilled, rows: Sequence[int], first: Sequence[int], limit: int, rules: Rules, alone: int
) -> list[tuple[list[int], float]]:
    """Continues some of the rows that `ask` filled, any of them more than once, for the `limit` that it left room for.

    `first` has the token that each response must start with, or -1. One that starts with `alone` ends there.
    Each comes with the probability of its other tokens.
    """
    mesh, count = model.execution.mesh, len(rows)
    size = round_up(1 << (count - 1).bit_length(), batch_shards(mesh))
    given = (put_rows(np.pad(np.array(x, np.int32), (0, size - count)), mesh) for x in (rows, first, [limit] * count))
    state = _start(filled, *given, rules, np.int32(alone), limit)
    state = advance(model.for_one_row() if size == 1 else model.for_decoding(), state, rules, np.int32(limit))
    assert state.log_prob is not None
    written = (row[row >= 0].tolist() for row in to_numpy(state.output)[:count])
    return [*zip(written, np.exp(to_numpy(state.log_prob))[:count].tolist(), strict=True)]
