"""Lays ragged prompts out as arrays, and runs them into a fresh KV cache."""

from collections.abc import Sequence
from typing import Self, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.attention import Cache, Prefix
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Route, Routing
from ring_jax.model.layers import Hidden
from ring_jax.parallel.sharding import batch_shards, put_rows, round_up

T = TypeVar("T")

_BUCKET = 32


def chunked(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def bucket(length: int) -> int:
    """Rounds a length up to one of a few sizes, each of which is compiled once."""
    return round_up(max(length, 1), max(_BUCKET, 1 << max(length.bit_length() - 2, 0)))


def padded_rows(count: int, mesh: Mesh) -> int:
    return round_up(1 << (count - 1).bit_length(), batch_shards(mesh))


def lone_row(ids: Sequence[int], mesh: Mesh, least: int = 0) -> np.ndarray:
    """One sequence as the first row of a batch, padded on the right."""
    tokens = np.zeros((padded_rows(1, mesh), bucket(max(len(ids), least))), np.int32)
    tokens[0, : len(ids)] = ids
    return tokens


class Prompts(struct.PyTreeNode):
    """Padded on the left, so that every row's next token goes to the same slot. Spare rows are empty."""

    tokens: Int[Array, "batch length"]
    valid: Bool[Array, "batch length"]

    @classmethod
    def pad(cls, prompts: Sequence[Sequence[int]], mesh: Mesh, least: int = 0) -> Self:
        return cls.of(prompts, padded_rows(len(prompts), mesh), bucket(max(least, *map(len, prompts))), mesh)

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], rows: int, length: int, mesh: Mesh) -> Self:
        tokens = np.full((rows, length), -1, np.int32)
        for row, prompt in zip(tokens, prompts, strict=False):
            row[len(row) - len(prompt) :] = prompt
        return cls(put_rows(tokens.clip(0), mesh), put_rows(tokens >= 0, mesh))


class Prefilled(struct.PyTreeNode):
    cache: Cache
    visible: Bool[Array, "batch slots"]
    logits: Float[Array, "batch vocab"]
    """For the token after each prompt."""
    router: Float[Array, "batch choices"]
    """The routers' mean log-probabilities at each prompt's last token."""


def prefill(
    model: Decoder,
    prompts: Prompts,
    more_slots: int,
    routing: Routing,
    route: Route | None,
    address: Hidden | None = None,
    prefix: Prefix | None = None,
) -> Prefilled:
    """The prompts follow `prefix`, if there is one."""
    (batch, length), start = prompts.tokens.shape, 0 if prefix is None else prefix.keys.shape[-1]
    slots, visible = start + length + more_slots, jnp.pad(prompts.valid, ((0, 0), (0, more_slots)))
    cache, positions = Cache.empty(model.arch, model.execution, batch, slots), jnp.cumsum(prompts.valid, axis=1) - 1
    if prefix is not None:
        visible, positions = jnp.concatenate([prefix.visible, visible], axis=1), positions + prefix.lengths[:, None]
        keys, values = cache.keys.at[..., :start].set(prefix.keys), cache.values.at[..., :start, :].set(prefix.values)
        cache = Cache(keys, values, jnp.int32(start))
    cache = cache.replace(mask=visible[:, None] & jnp.tri(length, slots, start, dtype=bool))
    hidden, routed, cache = model(prompts.tokens, positions, cache, routing, route, address=address)
    cache = cache.replace(slot=jnp.int32(start + length), mask=None)
    return Prefilled(cache, visible, model.logits(hidden[:, -1:])[:, 0], routed.log_probs[:, :, -1].mean(0))


def pad_routes(routes: Sequence[Sequence[int]], lengths: Sequence[int], prompts: Prompts, more: int) -> np.ndarray:
    """Each row's route for every slot. A route that is shorter than its row carries on with its last entry."""
    rows, length = prompts.tokens.shape
    padded = np.full((rows, length + more), NO_ROUTE, np.int32)
    for row, route, used in zip(padded, routes, lengths, strict=False):
        row[length - used :] = np.take(route, np.arange(used + more), mode="clip")
    return padded
