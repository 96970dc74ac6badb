"""The public function: checks its arguments, lays them out for the kernels, and ties forward to backward."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backward import backward
from pallas_kernels.forward import forward
from pallas_kernels.mask import MaskRule, Tokens
from pallas_kernels.schedule import needed_tiles
from pallas_kernels.tile import LANES, KernelConfig, stack_tokens

_MAX_DEFAULT_BLOCK = 512
# These two keep a kernel within the 16 MiB of VMEM that every TPU gives it.
_TEAM_ELEMENTS = 4 * 512 * 128
_WINDOW_ELEMENTS = 4096 * 128


@functools.partial(jax.jit, static_argnames=("sealed", "interpret", "shared_prefix", "block_size"))
def dual_causal_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    segment_ids: Int[Array, "batch length"],
    is_context: Bool[Array, "batch length"],
    *,
    sealed: bool = True,
    interpret: bool | pltpu.InterpretParams = False,
    shared_prefix: int = 0,
    block_size: int | None = None,
) -> Float[Array, "batch length heads dim"]:
    """Flash attention under RING's Dual Causal Attention mask, differentiable in q, k and v.

    Within its segment, a target token sees earlier target tokens, itself, and all of the context. With no context
    tokens this is causal attention over packed segments.

    Args:
        q: Queries, float32 or bfloat16. Scores are scaled by `dim ** -0.5` and accumulated in float32.
        k: Keys. Each key head serves `heads // kv_heads` consecutive query heads.
        v: Values.
        segment_ids: The example that each token belongs to. 0 is padding, whose outputs and gradients are zero.
        is_context: True for context tokens, False for target tokens.
        sealed: If True, a context token sees only the context, causally. If False it sees every earlier token of its
            segment, as the paper prints the mask, and a second layer can then pass a target its own future.
        interpret: Runs the kernels in Pallas's interpreter, which needs no TPU.
        shared_prefix: How many positions at the start of every row are visible to all later tokens, whatever their
            segment. Give them an id of their own: with an example's id they would also see its context.
        block_size: The side of a tile, a multiple of 128. By default at most 512, and chosen to need little padding.
            Rows of short examples are quicker at 256.

    Raises:
        ValueError: If shapes or dtypes do not fit together, or a setting is out of range.
    """
    _check_arrays(q, k, v, segment_ids, is_context)
    batch, length, heads, dim = q.shape
    if shared_prefix < 0:
        raise ValueError(f"shared_prefix must not be negative, got {shared_prefix}.")
    if block_size is None:
        block_size = _default_block_size(length)
    if block_size <= 0 or block_size % LANES:
        raise ValueError(f"block_size must be a positive multiple of {LANES}, got {block_size}.")
    blocks, group, elements = pl.cdiv(length, block_size), heads // k.shape[2], block_size * _round_up(dim, LANES)
    room = max(1, _TEAM_ELEMENTS * 2 // q.dtype.itemsize // elements)
    heads_at_once = max(n for n in range(1, room + 1) if group % n == 0)
    window = pl.cdiv(blocks, pl.cdiv(blocks, max(1, _WINDOW_ELEMENTS // elements)))
    config = KernelConfig(MaskRule(sealed, shared_prefix), block_size, interpret, heads_at_once, window)
    padded = _round_up(blocks, window) * block_size

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, padded - length)] + [(0, 0)] * (x.ndim - 2))

    def heads_first(x: Float[Array, "batch length heads dim"]) -> Float[Array, "heads token dim"]:
        return pad(x).reshape(batch * padded, -1, dim).swapaxes(0, 1)

    position = jnp.broadcast_to(jnp.arange(padded), (batch, padded))
    tokens = Tokens(position, pad(segment_ids).astype(jnp.int32), pad(is_context))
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


def _check_arrays(q: Array, k: Array, v: Array, segment_ids: Array, is_context: Array) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4 or x.size == 0:
            raise ValueError(f"{name} must be [batch, length, heads, dim] with no empty axis, got shape {x.shape}.")
    batch, length, heads, dim = q.shape
    kv_heads = k.shape[2]
    if not k.shape == v.shape == (batch, length, kv_heads, dim):
        raise ValueError(f"k and v must both be [{batch}, {length}, kv_heads, {dim}], got {k.shape} and {v.shape}.")
    if heads % kv_heads:
        raise ValueError(f"The {heads} query heads must be a multiple of the {kv_heads} key and value heads.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"q, k and v must be all float32 or all bfloat16, got {q.dtype}, {k.dtype} and {v.dtype}.")
    for name, x in {"segment_ids": segment_ids, "is_context": is_context}.items():
        if x.shape != (batch, length):
            raise ValueError(f"{name} must be [batch, length] = [{batch}, {length}], got shape {x.shape}.")
    if not jnp.issubdtype(segment_ids.dtype, jnp.integer):
        raise ValueError(f"segment_ids must be integers, got {segment_ids.dtype}.")
    if is_context.dtype != bool:
        raise ValueError(f"is_context must be boolean, got {is_context.dtype}.")
