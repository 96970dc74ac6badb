"""A batch that stays open: the base model's responses enter and leave its slots between steps.

It has one shape, whatever the prompts, so it is compiled once and rounds a row alike beside any neighbours.
"""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Rows, Rules, SamplerState, advance
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import batch_shards, round_up

_CHUNK = 64
_LENGTH_STRIDE, _FEW_SLOTS, _TOKENS_BETWEEN_LOOKS = 512, 8, 2


@functools.partial(jax.jit, static_argnames=("rows", "length"))
def _vacant(model: Decoder, rows: int, length: int) -> tuple[SamplerState, Cache]:
    """Also a cache of one row, to run prompts in."""
    numbers, table = jnp.zeros(rows, jnp.int32), jnp.full((rows, length), BASIC, jnp.int32)
    given = Rows(Prompts(table[:, :1], table[:, :1] > 0), table, numbers, jnp.zeros((rows, model.arch.vocab)))
    cache, scratch = (Cache.empty(model.arch, model.execution, count, length) for count in (rows, 1))
    return SamplerState(given, cache.replace(slot=numbers), table > 0, table - 1, numbers == 0, None), scratch


@functools.partial(jax.jit, donate_argnames="cache")
def _read(model: Decoder, cache: Cache, tokens: Int[Array, "1 chunk"], start: Int[Array, ""]) -> Cache:
    positions = start + jnp.arange(tokens.shape[1])[None]
    mask = jnp.arange(cache.values.shape[-2]) <= positions[..., None]
    return model(tokens, positions, cache.replace(slot=start, mask=mask), Routing.BASIC)[2].replace(mask=None)


@functools.partial(jax.jit, donate_argnames="state")
def _entered(
    state: SamplerState,
    row: Array,
    read: Cache,
    length: Array,
    last: Array,
    limit: Array,
    bonus: Float[Array, " vocab"],
) -> SamplerState:
    """The prompt's last token stands as the first of the output, so that an ordinary step takes it from there."""
    cache, rows, places = state.cache, state.rows, jnp.arange(state.output.shape[1])
    return state.replace(
        rows=rows.replace(limit=rows.limit.at[row].set(limit + 1), bonus=jnp.asarray(rows.bonus).at[row].set(bonus)),
        cache=cache.replace(
            keys=jax.lax.dynamic_update_slice_in_dim(cache.keys, read.keys, row, axis=1),
            values=jax.lax.dynamic_update_slice_in_dim(cache.values, read.values, row, axis=1),
            slot=cache.slot.at[row].set(length),
        ),
        visible=state.visible.at[row].set(places < length),
        output=state.output.at[row].set(jnp.where(places == 0, last, -1)),
        done=state.done.at[row].set(False),
    )


@functools.partial(jax.jit, donate_argnames="state")
def _left(state: SamplerState, row: Array) -> SamplerState:
    """Attention reads the cache as far as the longest row reaches, so a vacant one goes back to the start."""
    return state.replace(
        cache=state.cache.replace(slot=state.cache.slot.at[row].set(0)), done=state.done.at[row].set(True)
    )


class Slots:
    def __init__(self, model: Decoder, stop_ids: Sequence[int], count: int, length: int, *, warm: bool = True) -> None:
        """`length` is for a prompt and its response together. `warm` compiles everything now."""
        self._model, self._rules = model.for_decoding(), Rules.of(stop_ids, routing=Routing.BASIC)
        rows = round_up(count, batch_shards(model.execution.mesh))
        self._state, self._scratch = _vacant(self._model, rows, round_up(length, _CHUNK))
        self._length = length
        # Each program is compiled for a fresh state, and for one that the others have laid out.
        for _ in range(2 * warm):
            self.enter(0, [0] * min(length - 2, 2 * _CHUNK), 2)
            self.step(1)
            self.step(1)
            self.leave(0)

    @property
    def is_sound(self) -> bool:
        """A program that fails may already have been given the state's memory."""
        try:
            jax.block_until_ready((self._state, self._scratch))
        except RuntimeError:
            return False
        return True

    def enter(
        self, slot: int, prompt: Sequence[int], limit: int, bonuses: Mapping[int, float] | None = None, known: int = 0
    ) -> None:
        """The first `known` tokens are not read again: they open the prompt that entered last, before its end."""
        *earlier, last = prompt
        assert limit >= 1 and len(prompt) + max(limit, _CHUNK if known else 0) <= self._length
        padded = np.pad(np.array(earlier, np.int32), (0, _CHUNK))
        for start in range(known, len(earlier), _CHUNK):
            self._scratch = _read(self._model, self._scratch, padded[None, start : start + _CHUNK], np.int32(start))
        bonus = np.zeros(self._model.arch.vocab, np.float32)
        bonus[[*(bonuses or {})]] = [*(bonuses or {}).values()]
        row, length, token, most = np.array([slot, len(earlier), last, limit], np.int32)
        self._state = _entered(self._state, row, self._scratch, length, token, most, bonus)

    def leave(self, slot: int) -> None:
        self._state = _left(self._state, np.int32(slot))

    def step(self, tokens: int) -> list[tuple[list[int], bool]]:
        """Writes up to this many more in every slot. Returns each one's response so far, and whether it has ended."""
        self._state = advance(self._model, self._state, self._rules, np.int32(tokens))
        output, done = to_numpy(self._state.output)[:, 1:], to_numpy(self._state.done)
        return [(row[row >= 0].tolist(), bool(ended)) for row, ended in zip(output, done, strict=True)]


def generate_all(
    model: Decoder,
    stop_ids: Sequence[int],
    prompts: Sequence[Sequence[int]],
    bonuses: Sequence[Mapping[int, float]],
    limit: int,
    batch: int,
) -> list[list[int]]:
    """The base model's greedy responses to any number of prompts, which take turns in `batch` slots.

    A prompt takes a slot as soon as one is free, and what it opens with is not read again if the one before had it too.
    """
    if not prompts:
        return []
    count = batch if len(prompts) > _FEW_SLOTS else min(batch, _FEW_SLOTS)
    length = round_up(max(map(len, prompts)) + max(limit, _CHUNK), _LENGTH_STRIDE)
    slots, waiting = Slots(model, stop_ids, count, length, warm=False), iter(enumerate(prompts))
    inside, responses, before = dict[int, int](), dict[int, list[int]](), list[int]()
    while len(responses) < len(prompts):
        for slot, (number, prompt) in zip(sorted({*range(count)} - inside.keys()), waiting, strict=False):
            known = sum(itertools.takewhile(bool, map(operator.eq, before, prompt[:-1])))
            slots.enter(slot, prompt, limit, bonuses[number], known)
            inside[slot], before = number, [*prompt[:-1]]
        for slot, (tokens, ended) in enumerate(slots.step(_TOKENS_BETWEEN_LOOKS)):
            if ended and slot in inside:
                responses[inside.pop(slot)] = tokens
                slots.leave(slot)
    return [responses[number] for number in range(len(prompts))]
