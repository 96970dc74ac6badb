"""Compares the Pallas kernels with plain XLA, on the device that is about to use them."""

import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu.grouped import grouped_product
from ring_jax.model.attention import packed_kernel, xla_attention
from ring_jax.model.config import Architecture, Execution

# Several tiles, so that the kernel has to carry its softmax over and to skip some.
_EXAMPLES = (5, 700, 150, 1, 600)
_PADDING = 80
_MOST_TARGETS = 300
_WINDOW = 100
_GROUPS = np.repeat([2, 0, -1, 3, 2], [200, 3, 150, 130, 17])  # No row takes matrix 1.
# Of an array's norm. Rounding in bfloat16 gives about 0.005, and one wrong tile far more.
_TOLERANCE = 0.03


@functools.cache
def kernel_fault(arch: Architecture, execution: Execution, length: int = 0) -> str | None:
    """What is wrong with the kernels' outputs or gradients, if anything.

    `length` is the longest row that will be run. What a kernel needs of a chip's memory depends on it.
    """
    try:
        errors = kernel_errors(arch, execution, length)
    except Exception as error:  # The compiler and the chip can fail in many ways.
        return f"it failed with {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    wrong = (f"its {name} differs from XLA's by {off:.0%}" for name, off in errors.items() if not off < _TOLERANCE)
    return next(wrong, None)


def kernel_errors(arch: Architecture, execution: Execution, length: int = 0) -> dict[str, float]:
    """Each result's difference from XLA's, as a share of its norm."""
    errors = _attention_errors(arch, execution, length)
    if arch.window:  # Rows that are no longer than the window still go without one.
        errors |= {f"windowed {name}": off for name, off in _attention_errors(arch, execution, length, _WINDOW).items()}
    if execution.kernels == "gpu":  # A few rows, as in decoding, are tiled in another way.
        errors |= _grouped_errors("grouped product", _GROUPS, execution)
        errors |= _grouped_errors("product of few rows", _GROUPS[::25], execution)
    return errors


def _attention_errors(
    arch: Architecture, execution: Execution, length: int, window: int | None = None
) -> dict[str, float]:
    examples = (*_EXAMPLES[:-1], max(_EXAMPLES[-1], length - sum(_EXAMPLES[:-1]) - _PADDING))
    segment_ids = np.repeat([*range(1, len(examples) + 1), 0], [*examples, _PADDING])[None]
    is_context = np.concatenate([np.arange(n) >= _MOST_TARGETS for n in (*examples, _PADDING)])[None]
    positions = np.concatenate([np.arange(n) + examples[0] * (i > 0) for i, n in enumerate((*examples, _PADDING))])
    given = segment_ids, is_context, {"window": np.int32(window), "positions": positions[None]} if window else {}
    group = arch.heads // arch.kv_heads
    shapes = [(*segment_ids.shape, heads, arch.head_dim) for heads in (2 * group, 2, 2, 2 * group)]

    def attend(attention: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
        out = attention(*arrays[:-1], sealed=True, shared_prefix=examples[0], **arrays[-1])
        return jnp.where(arrays[3][..., None, None] > 0, out, 0)

    ours, theirs = (functools.partial(attend, one) for one in (packed_kernel(execution), xla_attention))
    return _compared(ours, theirs, ("output", "dq", "dk", "dv"), shapes, given, execution)


def _grouped_errors(name: str, groups: np.ndarray, execution: Execution) -> dict[str, float]:
    def dense(x: jax.Array, matrices: jax.Array, groups: jax.Array) -> jax.Array:
        return jnp.sum((x @ matrices) * (groups == jnp.arange(len(matrices))[:, None])[..., None], axis=0)

    ours = functools.partial(grouped_product, interpret=execution.interprets)
    names = name, f"{name}'s dx", f"{name}'s dw"
    shapes = [(len(groups), 192), (4, 192, 320), (len(groups), 320)]
    return _compared(ours, dense, names, shapes, (groups,), execution)


def _compared(
    ours: Callable[..., jax.Array],
    theirs: Callable[..., jax.Array],
    names: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    given: tuple[Any, ...],
    execution: Execution,
) -> dict[str, float]:
    """`shapes` are those of the inputs that have gradients, and then of the output."""
    rng = np.random.default_rng(0)
    *inputs, weights = (rng.normal(size=shape).astype(execution.dtype) for shape in shapes)

    @jax.jit  # Everything is an argument, since XLA would fold constants slowly, on the host.
    def results(inputs: list, weights: jax.Array, given: tuple) -> list[tuple[jax.Array, ...]]:
        passes = (jax.vjp(lambda *inputs, one=one: one(*inputs, *given), *inputs) for one in (ours, theirs))
        return [(out, *pull_back(weights)) for out, pull_back in passes]

    found, expected = jax.tree.map(lambda x: np.asarray(x, np.float32), results(inputs, weights, given))
    errors = (float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in zip(found, expected, strict=True))
    return dict(zip(names, errors, strict=True))
