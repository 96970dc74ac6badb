"""Grouped-query attention: over packed rows (`Packed`), a KV cache (`Cache`), or after a passage (`AfterPrefix`)."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import dual_causal_attention
from pallas_kernels.reference import dual_causal_mask
from ring_jax.model.backends.choice import backend
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.layers import Hidden, Init, RMSNorm, normalised, project
from ring_jax.model.positions import Positions, Window
from ring_jax.model.rope import rotate
from ring_jax.parallel.sharding import constrain, partition

Heads = Float[Array, "batch length heads dim"]
KVHeads = Float[Array, "batch length kv_heads dim"]
Keys = Float[Array, "batch kv_heads dim slots"]
Values = Float[Array, "batch kv_heads slots dim"]

# Rows are packed with short examples, whose masks leave most of a larger TPU tile empty.
PACKED_BLOCK = 256
_BAND = 32


def packed_kernel(execution: Execution) -> Callable[..., Heads]:
    block_size = PACKED_BLOCK if execution.kernels == "tpu" else None
    return functools.partial(
        dual_causal_attention, platform=execution.kernels, interpret=execution.interprets, block_size=block_size
    )


def _masked_attention(q: Heads, k: Keys, v: Values, mask: Bool[Array, "batch length slots"]) -> Heads:
    batch, length, heads, dim = q.shape
    groups = k.shape[1]
    # A group's query heads are stacked along the length, so that both products are plain batched matrix products.
    stacked = (q * dim**-0.5).swapaxes(1, 2).reshape(batch, groups, -1, dim)
    bias = jnp.tile(jnp.where(mask, 0.0, -1e30), (1, heads // groups, 1))[:, None]
    scores = jnp.einsum("bgqd,bgdk->bgqk", stacked, k, preferred_element_type=jnp.float32) + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    y = jnp.einsum("bgqk,bgkd->bgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return (y / weights.sum(-1, keepdims=True)).astype(v.dtype).reshape(batch, heads, length, dim).swapaxes(1, 2)


def xla_attention(q: Heads, k: KVHeads, v: KVHeads, segment_ids: Array, is_context: Array, **rule: Any) -> Heads:
    """What the kernel computes, but for padding, with the whole mask in memory."""
    mask = dual_causal_mask(segment_ids, is_context, **rule)
    return _masked_attention(q, k.swapaxes(1, 2).mT, v.swapaxes(1, 2), mask)


def _banded_attention(q: Heads, k: KVHeads, v: KVHeads, mask: Array, reach: int, shared_prefix: int) -> Heads:
    """Where no query sees ahead or further back than `reach`, a block of them needs only a few keys and the prefix."""
    batch, length = q.shape[:2]
    queries = np.arange(length).reshape(-1, _BAND)
    near = queries[:, :1] + np.arange(-reach, _BAND)
    keys = np.concatenate([np.tile(np.arange(shared_prefix), (len(near), 1)), near.clip(0)], axis=1)
    once = np.pad(near >= shared_prefix, ((0, 0), (shared_prefix, 0)), constant_values=True)
    mask = mask[:, queries[:, :, None], keys[:, None]] & once[:, None]
    k, v, mask = (x.reshape(-1, *x.shape[2:]) for x in (k[:, keys], v[:, keys], mask))
    y = _masked_attention(q.reshape(-1, _BAND, *q.shape[2:]), k.swapaxes(1, 2).mT, v.swapaxes(1, 2), mask)
    return y.reshape(batch, length, *y.shape[2:])


class Packed(struct.PyTreeNode):
    """Rows of whole examples under the Dual Causal Attention mask, which is causal when nothing is context."""

    segment_ids: Int[Array, "batch length"]
    is_context: Bool[Array, "batch length"]
    sealed: bool = struct.field(pytree_node=False, default=True)
    shared_prefix: int = struct.field(pytree_node=False, default=0)
    longest: int | None = struct.field(pytree_node=False, default=None)
    """Given only if no example has context, or more tokens than this."""
    grows: ClassVar[bool] = False

    @property
    def span(self) -> int:
        return self.shared_prefix + self.longest if self.longest else self.segment_ids.shape[1]

    def ruler(self, positions: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
        """An example follows the shared prefix in its positions, but not in its row."""
        return positions

    def attend(
        self, q: Heads, k: KVHeads, v: KVHeads, layer: Array, execution: Execution, window: Window | None = None
    ) -> tuple[Heads, Self]:
        rule: dict[str, Any] = {"sealed": self.sealed, "shared_prefix": self.shared_prefix}
        near: dict[str, Any] = {"window": window.size, "positions": window.ruler} if window else {}
        length = q.shape[1]
        if execution.attention == "xla" and self.longest and not length % _BAND and _BAND + self.longest < length:
            mask = dual_causal_mask(self.segment_ids, self.is_context, **rule, **near)
            return _banded_attention(q, k, v, mask, self.longest - 1, self.shared_prefix), self
        if execution.attention == "xla":
            return xla_attention(q, k, v, self.segment_ids, self.is_context, **rule, **near), self

        def kernel(near: dict[str, Any], *arrays: Array) -> Heads:
            return packed_kernel(execution)(*arrays, **rule, **near)

        # Query heads are split only as far as key heads can be, so that each group stays on one device.
        heads = partition(execution.mesh, k.shape, ("batch", None, "heads", None))
        rows = partition(execution.mesh, self.segment_ids.shape, ("batch", None))
        specs = {"window": P(), "positions": rows} if window else {}, heads, heads, heads, rows, rows
        sharded = jax.shard_map(kernel, mesh=execution.mesh, in_specs=specs, out_specs=heads, check_vma=False)
        return sharded(near, q, k, v, self.segment_ids, self.is_context), self


def _steps_back(mask: Bool[Array, "batch length slots"]) -> Int[Array, "batch length slots"]:
    """How many positions each visible key is behind each query, which sees its own text so far, in order."""
    return jax.lax.cumsum(mask.astype(jnp.int32), axis=2, reverse=True) - 1


def _within(mask: Bool[Array, "batch length slots"], window: Window | None) -> Bool[Array, "batch length slots"]:
    return mask & (window.ruler < window.size) if window else mask


class Prefix(struct.PyTreeNode):
    """The frozen keys and values of a passage for each row. It stands in the first `lengths` slots."""

    keys: Float[Array, "*microbatch layer batch kv_heads dim slots"]
    values: Float[Array, "*microbatch layer batch kv_heads slots dim"]
    lengths: Int[Array, "*microbatch batch"]

    @property
    def visible(self) -> Bool[Array, "batch slots"]:
        return jnp.arange(self.keys.shape[-1]) < self.lengths[:, None]


class AfterPrefix(struct.PyTreeNode):
    """Rows of tokens that follow a prefix, and see those of their own row that `mask` allows. It suits gradients."""

    prefix: Prefix
    mask: Bool[Array, "batch length length"]
    grows: ClassVar[bool] = False

    @property
    def span(self) -> int:
        return self.prefix.keys.shape[-1] + self.mask.shape[-1]

    @property
    def _whole_mask(self) -> Bool[Array, "batch length slots"]:
        return jnp.concatenate([jnp.repeat(self.prefix.visible[:, None], self.mask.shape[1], 1), self.mask], -1)

    def ruler(self, positions: Int[Array, "batch length"]) -> Int[Array, "batch length slots"]:
        return _steps_back(self._whole_mask)

    def attend(
        self, q: Heads, k: KVHeads, v: KVHeads, layer: Array, execution: Execution, window: Window | None = None
    ) -> tuple[Heads, Self]:
        keys = jnp.concatenate([self.prefix.keys[layer].astype(k.dtype), k.swapaxes(1, 2).mT], -1)
        values = jnp.concatenate([self.prefix.values[layer].astype(v.dtype), v.swapaxes(1, 2)], -2)
        return _masked_attention(q, keys, values, _within(self._whole_mask, window)), self


class BothWays(struct.PyTreeNode):
    """Rows of short texts, whose tokens see all of their own text. Its first token sees only itself."""

    mask: Bool[Array, "batch length length"]
    grows: ClassVar[bool] = False

    @classmethod
    def of(cls, owners: Int[Array, "batch length"], positions: Int[Array, "batch length"]) -> Self:
        return cls((owners[:, None] == owners[..., None]) & ((positions[..., None] > 0) | (positions[:, None] == 0)))

    @property
    def span(self) -> int:
        return self.mask.shape[-1]

    def ruler(self, positions: Int[Array, "batch length"]) -> Int[Array, "batch length length"]:
        return abs(positions[:, None] - positions[..., None])

    def attend(
        self, q: Heads, k: KVHeads, v: KVHeads, layer: Array, execution: Execution, window: Window | None = None
    ) -> tuple[Heads, Self]:
        return _masked_attention(q, k.swapaxes(1, 2).mT, v.swapaxes(1, 2), _within(self.mask, window)), self


def _put(stack: Array, new: Array, layer: Array, slot: Int[Array, "*batch"], axis: int) -> Array:
    """Writes one layer's keys or values into the stack of them all, from `slot` on along `axis`."""
    new = new.astype(stack.dtype)
    if not slot.ndim:
        return jax.lax.dynamic_update_slice(stack, new[None], [layer, *(slot if i == axis else 0 for i in range(1, 5))])
    # With the batch named as such, a sharded cache is written where it lies.
    numbers = jax.lax.ScatterDimensionNumbers((1, 2, 3), (0,), (0, axis), (1,), (0,))
    places = jnp.stack([jnp.full_like(slot, layer), slot], axis=1)
    return jax.lax.scatter(stack, places, new, numbers, indices_are_sorted=True, unique_indices=True, mode="clip")


class Cache(struct.PyTreeNode):
    """Keys and values so far. New tokens are written from `slot` on, and see the slots that `mask` allows.

    `slot` is one for all rows, or one for each.

    The mask is explicit so that a row can hold a tree of beams as well as a chain of tokens.
    """

    keys: Float[Array, "layer batch kv_heads dim slots"]
    values: Float[Array, "layer batch kv_heads slots dim"]
    slot: Int[Array, "*batch"]
    mask: Bool[Array, "batch length slots"] | None = None
    grows: ClassVar[bool] = True

    @classmethod
    def empty(cls, arch: Architecture, execution: Execution, batch: int, slots: int) -> Self:
        zeros = jnp.zeros((arch.layers, batch, arch.kv_heads, slots, arch.head_dim), backend(execution).cache_dtype)
        zeros = constrain(zeros, execution.mesh, None, "batch", "heads", None, None)
        return cls(zeros.mT, zeros, jnp.int32(0))

    @property
    def span(self) -> int:
        return self.keys.shape[-1]

    def ruler(self, positions: Int[Array, "batch length"]) -> Int[Array, "batch length slots"]:
        assert self.mask is not None
        return _steps_back(self.mask)

    def attend(
        self, q: Heads, k: KVHeads, v: KVHeads, layer: Array, execution: Execution, window: Window | None = None
    ) -> tuple[Heads, Self]:
        assert self.mask is not None
        mask = _within(self.mask, window)

        def write(keys: Array, values: Array) -> tuple[Array, Array]:
            return _put(keys, k.swapaxes(1, 2).mT, layer, self.slot, 4), _put(
                values, v.swapaxes(1, 2), layer, self.slot, 3
            )

        # `slot` is a constant in a prefill, and `layer` in a scan of one.
        keys, values = backend(execution).write_cache(write, (self.keys, self.values), layer + self.slot.max())

        def read(slots: int, keys: Array, values: Array) -> Heads:
            return _masked_attention(q, keys[layer, ..., :slots], values[layer, :, :, :slots], mask[..., :slots])

        slots = mask.shape[-1]
        size = -(-slots // backend(execution).cache_parts)
        readers = [functools.partial(read, min(end, slots)) for end in range(size, slots + size, size)]
        y = jax.lax.switch((self.slot.max() + q.shape[1] - 1) // size, readers, keys, values)
        return y.astype(q.dtype), self.replace(keys=keys, values=values)


View = TypeVar("View", Packed, Cache, AfterPrefix, BothWays)


class Attention(nnx.Module):
    def __init__(self, arch: Architecture, init: Init) -> None:
        self.head_dim, self.query_scale = arch.head_dim, arch.query_scale
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        self.query = init("query", (arch.embed, queries), ("embed", "heads"))
        self.key = init("key", (arch.embed, keys), ("embed", "heads"))
        self.value = init("value", (arch.embed, keys), ("embed", "heads"))
        self.output = init("output", (queries, arch.embed), ("heads", "embed"))
        self.query_bias = init("query_bias", (queries,), ("heads",)) if arch.qkv_bias else None
        self.key_bias = init("key_bias", (keys,), ("heads",)) if arch.qkv_bias else None
        self.value_bias = init("value_bias", (keys,), ("heads",)) if arch.qkv_bias else None
        self.output_bias = init("output_bias", (arch.embed,), (None,)) if arch.output_bias else None
        widths = (queries, keys) if arch.qk_norm_spans_heads else (arch.head_dim, arch.head_dim)
        self.query_norm = RMSNorm("query_norm", widths[0], arch, init) if arch.qk_norm else None
        self.key_norm = RMSNorm("key_norm", widths[1], arch, init) if arch.qk_norm else None

    def __call__(
        self, x: Hidden, places: Positions, view: View, layer: Array, execution: Execution
    ) -> tuple[Hidden, View]:
        def heads(weight: nnx.Param, bias: nnx.Param | None) -> Heads:
            y = project(x, weight, bias).reshape(*x.shape[:2], -1, self.head_dim)
            return constrain(y, execution.mesh, "batch", None, "heads", None)

        q, k, v = heads(self.query, self.query_bias), heads(self.key, self.key_bias), heads(self.value, self.value_bias)
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm.of_heads(q), self.key_norm.of_heads(k)
        if places.arch.value_norm:
            v = normalised(v, places.arch.norm_epsilon).astype(v.dtype)
        if places.query_scales is not None:
            q *= places.query_scales.astype(q.dtype)
        q, rotation = q if self.query_scale == 1 else q * self.query_scale, places.rotation(layer)
        y, view = view.attend(rotate(q, rotation), rotate(k, rotation), v, layer, execution, places.window(layer))
        return project(y.reshape(*x.shape[:2], -1), self.output, self.output_bias), view
