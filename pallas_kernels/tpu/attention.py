"""Lays the arrays out for the kernels, and ties forward to backward."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from pallas_kernels.mask import MaskRule, Tokens
from pallas_kernels.schedule import needed_tiles
from pallas_kernels.tpu.backward import backward
from pallas_kernels.tpu.forward import forward
from pallas_kernels.tpu.tile import LANES, KernelConfig, stack_tokens

_MAX_DEFAULT_BLOCK = 512
# These two keep a kernel within the 16 MiB of VMEM that every TPU gives it.
_TEAM_ELEMENTS = 4 * 512 * 128
_PANEL_ELEMENTS = 4096 * 128


def attend(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    tokens: Tokens,
    rule: MaskRule,
    block_size: int | None,
    interpret: bool | pltpu.InterpretParams,
) -> Float[Array, "batch length heads dim"]:
    batch, length, heads, dim = q.shape
    if block_size is None:
        block_size = _default_block_size(length)
    if block_size <= 0 or block_size % LANES:
        raise ValueError(f"block_size must be a positive multiple of {LANES}, got {block_size}.")
    blocks, group, elements = pl.cdiv(length, block_size), heads // k.shape[2], block_size * _round_up(dim, LANES)
    room = max(1, _TEAM_ELEMENTS * 2 // q.dtype.itemsize // elements)
    heads_at_once = max(n for n in range(1, room + 1) if group % n == 0)
    panel = pl.cdiv(blocks, pl.cdiv(blocks, max(1, _PANEL_ELEMENTS // elements)))
    config = KernelConfig(rule, block_size, interpret, heads_at_once, panel)
    padded = _round_up(blocks, panel) * block_size

    def heads_first(x: Float[Array, "batch length heads dim"]) -> Float[Array, "heads token dim"]:
        return (
            jnp.pad(x, ((0, 0), (0, padded - length), (0, 0), (0, 0))).reshape(batch * padded, -1, dim).swapaxes(0, 1)
        )

    tokens = tokens.padded(padded)
    needed = needed_tiles(tokens, config.rule, block_size)
    out = _attend(config, heads_first(q), heads_first(k), heads_first(v), stack_tokens(tokens), needed)
    return out.swapaxes(0, 1).reshape(batch, padded, heads, dim)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(config: KernelConfig, q: Array, k: Array, v: Array, tokens: Array, needed: Array) -> Array:
    return forward(q, k, v, tokens, needed, config)[0]


def _attend_forward(
    config: KernelConfig, q: Array, k: Array, v: Array, tokens: Array, needed: Array
) -> tuple[Array, tuple[Array, ...]]:
    out, logsumexp = forward(q, k, v, tokens, needed, config)
    return out, (q, k, v, tokens, needed, out, logsumexp)


def _attend_backward(config: KernelConfig, saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, tokens, needed, out, logsumexp = saved
    return *backward(q, k, v, tokens, needed, out, logsumexp, d_out, config), None, None


_attend.defvjp(_attend_forward, _attend_backward)


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _default_block_size(length: int) -> int:
    """The smallest block that covers the row in as few blocks as the largest would."""
    blocks = -(-length // _MAX_DEFAULT_BLOCK)
    return _round_up(length, blocks * LANES) // blocks
