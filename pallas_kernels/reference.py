"""Dual Causal Attention in plain `jax.numpy`: the kernel's oracle, and the path for other hardware."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.mask import MaskRule, tokens_of


def dual_causal_mask(
    segment_ids: Int[Array, "batch length"],
    is_context: Bool[Array, "batch length"],
    *,
    sealed: bool = True,
    shared_prefix: int = 0,
    window: int | Int[Array, ""] | None = None,
    positions: Int[Array, "batch length"] | None = None,
) -> Bool[Array, "batch query key"]:
    """The whole mask, True where a query sees a key."""
    tokens = tokens_of(segment_ids, is_context, window, positions)
    query, key = jax.tree.map(lambda x: x[:, :, None], tokens), jax.tree.map(lambda x: x[:, None, :], tokens)
    return MaskRule(sealed, shared_prefix).visible(query, key)


def reference_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    segment_ids: Int[Array, "batch length"],
    is_context: Bool[Array, "batch length"],
    *,
    sealed: bool = True,
    shared_prefix: int = 0,
    window: int | Int[Array, ""] | None = None,
    positions: Int[Array, "batch length"] | None = None,
) -> Float[Array, "batch length heads dim"]:
    """What `dual_causal_attention` computes, with every score held in memory."""
    batch, length, heads, dim = q.shape
    kv_heads = k.shape[2]
    mask = dual_causal_mask(
        segment_ids, is_context, sealed=sealed, shared_prefix=shared_prefix, window=window, positions=positions
    )
    grouped = q.reshape(batch, length, kv_heads, heads // kv_heads, dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32) * dim**-0.5
    # A finite fill keeps a padding query, which sees nothing, free of NaNs; its output is then set to zero.
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min))
    out = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return jnp.where(mask.any(-1)[:, :, None, None], out.reshape(q.shape), 0).astype(q.dtype)
