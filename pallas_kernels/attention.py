"""The public function: checks its arguments, and passes them to the kernels of a TPU or a GPU."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.gpu import attention as gpu
from pallas_kernels.mask import MaskRule, tokens_of
from pallas_kernels.tpu import attention as tpu


@functools.partial(jax.jit, static_argnames=("sealed", "interpret", "shared_prefix", "block_size", "platform"))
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
    window: int | Int[Array, ""] | None = None,
    positions: Int[Array, "batch length"] | None = None,
    block_size: int | None = None,
    platform: Literal["tpu", "gpu"] | None = None,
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
        interpret: Runs the kernels in Pallas's interpreter, which needs no accelerator.
        shared_prefix: How many positions at the start of every row are visible to all later tokens, whatever their
            segment. Give them an id of their own: with an example's id they would also see its context.
        window: If given, a query sees only keys whose position is less than this far from its own, on either side.
            It may be traced, so the layers of a scan can differ: give a global layer one beyond every position.
        positions: What the window measures: the positions that RoPE was given. By default a token's place in its row,
            which is as good except behind a shared prefix.
        block_size: The side of a tile. For a TPU it is a multiple of 128, by default at most 512 and chosen to need
            little padding; rows of short examples are quicker at 256. For a GPU it is a power of two, from 16 up.
        platform: Whose kernels to use. By default the GPU's if that is JAX's backend and `interpret` is off.

    Raises:
        ValueError: If shapes or dtypes do not fit together, or a setting is out of range.
    """
    _check_arrays(q, k, v, segment_ids, is_context)
    if window is not None and (jnp.ndim(window) or not jnp.issubdtype(jnp.result_type(window), jnp.integer)):
        raise ValueError(f"window must be one integer, got {jnp.result_type(window)} of shape {jnp.shape(window)}.")
    if positions is not None and (positions.shape != q.shape[:2] or not jnp.issubdtype(positions.dtype, jnp.integer)):
        raise ValueError(f"positions must be [batch, length] integers, got {positions.dtype}{list(positions.shape)}.")
    if shared_prefix < 0:
        raise ValueError(f"shared_prefix must not be negative, got {shared_prefix}.")
    if platform not in (None, "tpu", "gpu"):
        raise ValueError(f"platform must be 'tpu' or 'gpu', got {platform!r}.")
    tokens = tokens_of(segment_ids, is_context, window, positions)
    arguments = q, k, v, tokens, MaskRule(sealed, shared_prefix), block_size
    if platform == "gpu" or (platform is None and not interpret and jax.default_backend() == "gpu"):
        return gpu.attend(*arguments, bool(interpret))
    return tpu.attend(*arguments, interpret)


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
