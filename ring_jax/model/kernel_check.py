"""Compares the attention kernel with plain XLA attention, on the device that is about to use it."""

import functools
import textwrap
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ring_jax.model.attention import packed_kernel, xla_attention
from ring_jax.model.config import Architecture, Execution

# Several tiles, so that the kernel has to carry its softmax over and to skip some.
_EXAMPLES = (5, 700, 150, 1, 600)
_PADDING = 80
_MOST_TARGETS = 300
# Of an array's norm. Rounding in bfloat16 gives about 0.005, and one wrong tile far more.
_TOLERANCE = 0.03


@functools.cache
def kernel_fault(arch: Architecture, execution: Execution) -> str | None:
    """What is wrong with the kernel's output or gradients, if anything."""
    segment_ids = np.repeat([*range(1, len(_EXAMPLES) + 1), 0], [*_EXAMPLES, _PADDING])[None]
    is_context = np.concatenate([np.arange(n) >= _MOST_TARGETS for n in (*_EXAMPLES, _PADDING)])
    rng, group = np.random.default_rng(0), arch.heads // arch.kv_heads
    *qkv, weights = (
        rng.normal(size=(*segment_ids.shape, heads, arch.head_dim)).astype(execution.dtype)
        for heads in (2 * group, 2, 2, 2 * group)
    )
    kernel = functools.partial(packed_kernel, interpret=execution.attention == "interpret")

    def results(attention: Callable[..., jax.Array]) -> list[np.ndarray]:
        def attend(*qkv: jax.Array) -> jax.Array:
            out = attention(*qkv, segment_ids, is_context[None], sealed=True, shared_prefix=_EXAMPLES[0])
            return jnp.where(segment_ids[..., None, None] > 0, out, 0)

        @jax.jit
        def both_ways(*qkv: jax.Array) -> tuple[jax.Array, ...]:
            out, pull_back = jax.vjp(attend, *qkv)
            return out, *pull_back(weights)

        return [np.asarray(x, np.float32) for x in both_ways(*qkv)]

    try:
        ours = results(kernel)
    except Exception as error:  # The compiler and the chip can fail in many ways.
        return f"it failed with {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    for name, x, expected in zip(("output", "dq", "dk", "dv"), ours, results(xla_attention), strict=True):
        if not (error_share := np.linalg.norm(x - expected) / np.linalg.norm(expected)) < _TOLERANCE:
            return f"its {name} differs from XLA's by {error_share:.0%}"
    return None
