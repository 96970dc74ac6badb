"""Flash attention on a GPU, under the Dual Causal Attention mask.

A program owns one block of one head, and loops over the blocks that it needs of the other side. The backward pass is
two kernels, one that owns queries and one that owns keys. So nothing is added atomically, and results repeat exactly.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float

from pallas_kernels.mask import MaskRule, Tokens
from pallas_kernels.products import SAVED, matmul
from pallas_kernels.schedule import Visits, list_visits, needed_tiles

_SMALLEST = 16  # The side of the smallest product that Triton takes.
_TILE_BYTES = 2**14  # The backward pass holds six or so, and an L4 or a GeForce card has 99 KiB of shared memory.
_INITIAL_MAX = -1e30  # Finite, so that a query that has seen no key never computes `inf - inf`.


class Tiling(NamedTuple):
    own: int
    """The tokens that a program owns."""
    other: int
    """The tokens of the other side that it takes at once."""
    warps: int = 4
    stages: int = 2


_TILINGS = Tiling(64, 64), Tiling(64, 64), Tiling(64, 64)


@dataclasses.dataclass(frozen=True)
class _Config:
    rule: MaskRule
    scale: float
    interpret: bool
    forward: Tiling
    dq: Tiling
    dkv: Tiling

    @property
    def finest(self) -> int:
        return min(side for tiling in (self.forward, self.dq, self.dkv) for side in tiling[:2])


class _Row(NamedTuple):
    """Whole arrays outside a kernel. Inside, refs to one row, and to the query heads of one key head or to one of them.

    Scores and their log-sum-exp are in bits, since a GPU's exponential has base 2.
    """

    q: Float[Array, "*batch length heads dim"]
    k: Float[Array, "..."]
    v: Float[Array, "..."]
    fields: tuple[Array, ...]
    """Those of `Tokens` after the position, as integers."""
    d_out: Any = None
    logsumexp: Any = None
    delta: Any = None

    def tokens(self, block: pl.Slice, axis: int) -> Tokens:
        """As a tile's column if `axis` is 0, and otherwise as its row."""
        segment, is_context, *more = (field[block] for field in self.fields)
        fields = block.start + jnp.arange(block.size), segment, is_context != 0, *more
        return Tokens(*(jnp.expand_dims(field, 1 - axis) for field in fields))


def _block(number: Array, size: int) -> pl.Slice:
    return pl.Slice(pl.multiple_of(number * size, size), size)


def _scores(a: Array, b: Array, visible: Array, config: _Config) -> Array:
    return jnp.where(visible, matmul(a, b, contract=(1, 1)) * (config.scale * math.log2(math.e)), -jnp.inf)


def _forward_kernel(row: _Row, visits: Visits, out_ref: Any, logsumexp_ref: Any, *, config: _Config) -> None:
    own = _block(pl.program_id(0), config.forward.own)
    q, queries = row.q[own, 0], row.tokens(own, 0)

    def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (acc, old_max, total), keys = carry, _block(visits.blocks[step], config.forward.other)
        scores = _scores(q, row.k[keys], config.rule.visible(queries, row.tokens(keys, 1)), config)
        new_max = jnp.maximum(old_max, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - new_max[:, None]), jnp.exp2(old_max - new_max)
        acc = decay[:, None] * acc + matmul(weights.astype(q.dtype), row.v[keys])
        return acc, new_max, decay * total + weights.sum(axis=1)

    start = jnp.zeros(q.shape, jnp.float32), jnp.full(len(q), _INITIAL_MAX, jnp.float32), jnp.zeros(len(q), jnp.float32)
    acc, highest, total = lax.fori_loop(0, visits.total[...], visit, start)
    total = jnp.where(total == 0, 1.0, total)  # Zero only for padding.
    out_ref[...] = (acc / total[:, None]).astype(q.dtype)
    logsumexp_ref[...] = highest + jnp.log(total) * math.log2(math.e)


def _dq_kernel(row: _Row, visits: Visits, dq_ref: Any, *, config: _Config) -> None:
    own = _block(pl.program_id(0), config.dq.own)
    q, d_out, queries = row.q[own, 0], row.d_out[own, 0], row.tokens(own, 0)
    logsumexp, delta = row.logsumexp[0, own][:, None], row.delta[0, own][:, None]

    def visit(step: Array, dq: Array) -> Array:
        keys = _block(visits.blocks[step], config.dq.other)
        k = row.k[keys]
        weights = jnp.exp2(_scores(q, k, config.rule.visible(queries, row.tokens(keys, 1)), config) - logsumexp)
        d_scores = weights * (matmul(d_out, row.v[keys], contract=(1, 1)) - delta)
        return dq + matmul(d_scores.astype(k.dtype), k)

    dq = lax.fori_loop(0, visits.total[...], visit, jnp.zeros(q.shape, jnp.float32))
    dq_ref[...] = (dq * config.scale).astype(q.dtype)


def _dkv_kernel(row: _Row, visits: Visits, dk_ref: Any, dv_ref: Any, *, config: _Config) -> None:
    """Its tiles have keys down and queries across."""
    own, group = _block(pl.program_id(0), config.dkv.own), jnp.int32(row.q.shape[1])
    k, v, keys = row.k[own], row.v[own], row.tokens(own, 0)

    def visit(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        queries, head = _block(visits.blocks[lax.div(step, group)], config.dkv.other), lax.rem(step, group)
        q, d_out = row.q[queries, head], row.d_out[queries, head]
        scores = _scores(k, q, config.rule.visible(row.tokens(queries, 1), keys), config)
        weights = jnp.exp2(scores - row.logsumexp[head, queries][None])
        d_scores = weights * (matmul(v, d_out, contract=(1, 1)) - row.delta[head, queries][None])
        return carry[0] + matmul(d_scores.astype(q.dtype), q), carry[1] + matmul(weights.astype(q.dtype), d_out)

    dk, dv = lax.fori_loop(0, visits.total[...] * group, visit, (jnp.zeros(k.shape, jnp.float32),) * 2)
    dk_ref[...], dv_ref[...] = (dk * config.scale).astype(k.dtype), dv.astype(v.dtype)


def _launch(kernel: Callable[..., None], tiling: Tiling, row: _Row, needed: Array, outs: list, config: _Config) -> Any:
    """Runs a program for each owned block of each head of `outs[0]`. `needed` has the owned blocks first."""
    (batch, length, heads, dim), programs = row.q.shape, outs[0].shape[2]
    for_a_key_head, blocks = programs // row.k.shape[2], length // tiling.own
    tiles = needed.reshape(batch, blocks, tiling.own // config.finest, length // tiling.other, -1).any((2, 4))

    of_queries = pl.BlockSpec((None, length, heads // programs, dim), lambda i, head, b: (b, 0, head, 0))
    of_keys = pl.BlockSpec((None, length, None, dim), lambda i, head, b: (b, 0, lax.div(head, for_a_key_head), 0))
    of_tokens = pl.BlockSpec((None, length), lambda i, head, b: (b, 0))
    statistic = pl.BlockSpec((None, heads // programs, length), lambda i, head, b: (b, head, 0))
    backward = () if row.d_out is None else (of_queries, statistic, statistic)
    specs: Any = of_queries, of_keys, of_keys, (of_tokens,) * len(row.fields), *backward
    lists: Any = (
        pl.BlockSpec((None, None, tiles.shape[-1]), lambda i, head, b: (b, i, 0)),
        pl.BlockSpec((None, None), lambda i, head, b: (b, i)),
    )
    by_rank = {
        4: pl.BlockSpec((None, tiling.own, None, dim), lambda i, head, b: (b, i, head, 0)),
        3: pl.BlockSpec((None, None, tiling.own), lambda i, head, b: (b, head, i)),
    }
    return pl.pallas_call(
        functools.partial(kernel, config=config),
        out_shape=[jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outs],
        grid=(blocks, programs, batch),
        in_specs=(_Row(*specs), Visits(*lists)),
        out_specs=[by_rank[out.ndim] for out in outs],
        compiler_params=pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=config.interpret,
        name=f"dual_causal_attention{kernel.__name__}",
    )(row, list_visits(tiles))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: _Config, row: _Row, needed: Array) -> Array:
    return _attend_forward(config, row, needed)[0]


def _attend_forward(config: _Config, row: _Row, needed: Array) -> tuple[Array, tuple]:
    batch, length, heads, _ = row.q.shape
    outs = [row.q, jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)]
    out, logsumexp = checkpoint_name(_launch(_forward_kernel, config.forward, row, needed, outs, config), SAVED)
    return out, (row, needed, out, logsumexp)


def _attend_backward(config: _Config, saved: tuple, d_out: Array) -> tuple[Any, None]:
    row, needed, out, logsumexp = saved
    # The softmax gradient needs each query's sum of `weights * d_weights` over all keys, which equals this.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).mT
    row = row._replace(d_out=d_out, logsumexp=logsumexp, delta=delta)
    [dq] = _launch(_dq_kernel, config.dq, row, needed, [row.q], config)
    dk, dv = _launch(_dkv_kernel, config.dkv, row, needed.mT, [row.k, row.v], config)
    return _Row(dq, dk, dv, None), None  # type: ignore[arg-type]


_attend.defvjp(_attend_forward, _attend_backward)


def attend(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    tokens: Tokens,
    rule: MaskRule,
    block_size: int | None,
    interpret: bool,
) -> Float[Array, "batch length heads dim"]:
    _, length, _, dim = q.shape
    width = max(pl.next_power_of_2(dim), _SMALLEST)
    most_tokens = max(_TILE_BYTES // (width * q.dtype.itemsize), _SMALLEST)
    if block_size is None and any(most_tokens < max(tiling[:2]) for tiling in _TILINGS):
        block_size = most_tokens
    if block_size is not None and (block_size < _SMALLEST or block_size.bit_count() > 1):
        raise ValueError(f"On a GPU, block_size must be a power of two from {_SMALLEST} up, got {block_size}.")
    tilings = _TILINGS if block_size is None else (Tiling(block_size, block_size),) * 3
    config = _Config(rule, dim**-0.5, interpret, *tilings)
    more = -length % max(side for tiling in tilings for side in tiling[:2])

    q, k, v = (jnp.pad(x, ((0, 0), (0, more), (0, 0), (0, width - dim))) for x in (q, k, v))
    tokens = tokens.padded(length + more)
    fields = tuple(field.astype(jnp.int32) for field in tokens[1:] if field is not None)
    return _attend(config, _Row(q, k, v, fields), needed_tiles(tokens, rule, config.finest))[:, :length, :, :dim]
