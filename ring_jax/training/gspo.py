"""Group Sequence Policy Optimization (Zheng et al., arXiv 2507.18071), as pure functions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

PerToken = Float[Array, "row length"]


def group_advantages(rewards: Real[np.ndarray, "prompt sample"]) -> Float[np.ndarray, "prompt sample"]:
    """Standardises rewards within each prompt. Equal rewards get zero, and so does a NaN, which is left out."""
    known = np.ma.masked_invalid(rewards)
    spread = known.std(axis=1, keepdims=True)
    return ((known - known.mean(axis=1, keepdims=True)) / np.ma.masked_less(spread, 1e-6)).filled(0.0)


def sequence_ratios(
    log_probs: PerToken, old_log_probs: PerToken, segment_ids: Int[Array, "row length"], mask: Bool[Array, "row length"]
) -> PerToken:
    """At each token, the ratio of its response: exp of the mean of log π - log π_old over the response's tokens."""

    def in_row(change: Array, segments: Array, mask: Array) -> Array:
        def total(x: Array) -> Array:
            return jax.ops.segment_sum(x, segments, len(segments) + 1)[segments]

        return jnp.exp(total(jnp.where(mask, change, 0)) / total(mask.astype(jnp.float32)).clip(1))

    return jax.vmap(in_row)(log_probs - old_log_probs, segment_ids, mask)


def clipped_objective(
    ratios: PerToken, advantages: Real[Array, "row length"], clip_low: float, clip_high: float
) -> PerToken:
    return jnp.minimum(ratios * advantages, ratios.clip(1 - clip_low, 1 + clip_high) * advantages)
