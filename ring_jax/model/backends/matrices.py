"""The forms in which a CPU decodes with stacked matrices."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, UInt32

from ring_jax.model.backends.per_layer import PerLayer
from ring_jax.model.config import Execution

T = TypeVar("T")

_MOST_BYTES_COPIED = 3 * 10**9
_FEW_ROWS = 64
_UPPER_HALF = np.uint32(0xFFFF0000)
_LONGEST_SUM = 32  # XLA breaks the sum over a longer axis into windows, which it does not vectorise.


class Views(PerLayer):
    """An array for each matrix, among which a `lax.switch` that holds nothing but the product picks.

    XLA on CPU repacks the right operand of every product. A transposed copy can be the left one, which on some
    processors is two to three times as quick for a few rows.
    """

    transposed: bool = struct.field(pytree_node=False, default=False)

    def times(self, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return jax.lax.switch(self.layer, [functools.partial(self._times, one) for one in self.matrices], rows)

    def _times(self, matrix: Array, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        """XLA multiplies a single row on one core. As a batch of partial products it goes to a threaded library."""
        matrix = matrix.astype(rows.dtype)
        if len(rows) > 1:
            return times_transposed(rows, matrix) if self.transposed else rows @ matrix
        parts = matrix.reshape(math.gcd(len(matrix), 16), -1, matrix.shape[1])
        if self.transposed:
            return jnp.einsum("poi,pi->po", parts, jnp.repeat(rows, len(parts), axis=0)).reshape(1, -1)
        return jnp.einsum("rpi,pio->pro", rows.reshape(1, len(parts), -1), parts).sum(0)


class ForOneRow(PerLayer):
    """A transposed stack, [matrix, outputs, inputs]. For one row, reading it from memory is the whole cost.

    Checkpoints come in bfloat16, and an addressed memory is rounded to it. So even float32 weights can usually be
    held two to a word, with nothing lost: one from the first half of the inputs, and below it one from the second.
    The product is a loop that XLA compiles with the slice and the widening in it, and shares among the cores.
    """

    def times(self, rows: Float[Array, "1 inputs"]) -> Float[Array, "1 outputs"]:
        """In a conditional, so that XLA neither fuses its neighbours into it nor widens a whole head beforehand."""
        shape = 1, self.matrices.shape[1]
        return jax.lax.cond(jnp.isnan(rows[0, 0]), lambda _: jnp.full(shape, jnp.nan, jnp.float32), self._times, rows)

    def _times(self, rows: Float[Array, "1 inputs"]) -> Float[Array, "1 outputs"]:
        layer, x = 0 if self.layer is None else self.layer, rows[0].astype(jnp.float32)
        matrix = jax.lax.dynamic_index_in_dim(self.matrices, layer, keepdims=False, allow_negative_indices=False)
        halved, width = matrix.dtype == jnp.uint32, matrix.shape[1]
        lanes = math.gcd(width, _LONGEST_SUM)
        # LLVM vectorises the innermost sum only if that has too much in it to be unrolled first.
        count = width // lanes
        fitting = (n for n in range(1 if halved else 3, count) if count % n == 0 and count <= n * _LONGEST_SUM)
        terms = next(fitting, count)
        matrix, x = matrix.reshape(len(matrix), -1, terms, lanes), x.reshape(1 + halved, -1, terms, lanes)

        def term(part: Array, x: Array) -> Array:
            return _floats(part & _UPPER_HALF) * x[0] + _floats(part << 16) * x[1] if halved else part * x[0]

        products = functools.reduce(jnp.add, (term(matrix[:, :, n], x[:, :, n]) for n in range(terms)))
        return jax.lax.reduce(products, np.float32(0), _unrecognised_sum, (1, 2))[None]


def _unrecognised_sum(a: Array, b: Array) -> Array:
    """`a + b`. XLA would hand a plain sum to a library, which needs its terms written out to memory first."""
    return a + jax.lax.reduce_precision(b, exponent_bits=8, mantissa_bits=23)


def _floats(words: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.lax.bitcast_convert_type(words, jnp.float32)


def times_transposed(x: Float[Array, "*rows inputs"], matrix: Float[Array, "outputs inputs"], **options: Any) -> Array:
    """`x @ matrix.T` on a CPU, which repacks whichever of the two is cheaper."""
    if math.prod(x.shape[:-1]) > _FEW_ROWS:
        return jnp.einsum("...i,oi->...o", x, matrix, **options)
    # Without the barrier, XLA would move the transpose back inside the product.
    return jnp.moveaxis(jax.lax.optimization_barrier(jnp.einsum("oi,...i->o...", matrix, x, **options)), 0, -1)


def for_decoding(layers: T, execution: Execution, *, one_row: bool) -> T:
    """Layers with a `PerLayer` for each stack of matrices. If they are too large to copy, the two share memory."""
    stacks = [stack for path, stack in jax.tree.leaves_with_path(layers) if _is_matrices(path, stack)]
    if sum(stack.nbytes for stack in stacks) > _MOST_BYTES_COPIED:
        forms: list[PerLayer] = [Views(_views(stack)) for stack in stacks]
    else:
        forms = _kept(stacks, execution, _for_one_row if one_row else _transposed_views)
    each = (form.replace(experts=math.prod(stack.shape[1:-2])) for form, stack in zip(forms, stacks, strict=True))
    return jax.tree.map_with_path(lambda path, stack: next(each) if _is_matrices(path, stack) else stack, layers)


def head_for_one_row(head: Float[Array, "vocab embed"], execution: Execution) -> PerLayer | Float[Array, "vocab embed"]:
    return _kept([head], execution, _for_head)[0] if head.nbytes <= _MOST_BYTES_COPIED // 3 else head


def _is_matrices(path: jax.tree_util.KeyPath, stack: Array) -> bool:
    small = any(name in jax.tree_util.keystr(path) for name in ("router", "factor"))
    return not small and stack.ndim >= 3


def _kept(
    stacks: list[Array], execution: Execution, copy: Callable[[list[Array], bool], list[PerLayer]]
) -> list[PerLayer]:
    """An array never changes, so models that share it share its copy, which lasts no longer than it does."""
    kept = execution.kept
    if new := [stack for stack in stacks if (id(stack), copy) not in kept]:
        for stack, form in zip(new, copy(new, execution.dtype == jnp.bfloat16), strict=True):
            kept[id(stack), copy] = form
            weakref.finalize(stack, kept.pop, (id(stack), copy), None)
    return [kept[id(stack), copy] for stack in stacks]


def _transposed_views(stacks: list[Array], rounded: bool) -> list[PerLayer]:
    return [Views(_views(copy), transposed=True) for copy in _copies(stacks, (False,) * len(stacks), transpose=True)]


def _for_one_row(stacks: list[Array], rounded: bool, transpose: bool = True) -> list[PerLayer]:
    """`rounded` says that the arithmetic is in bfloat16, which would round the weights anyway."""
    exact = [True] * len(stacks) if rounded else jax.device_get(_fit_bfloat16(stacks))
    even = (stack.shape[-2 if transpose else -1] % 2 == 0 for stack in stacks)
    halve = tuple(map(all, zip(exact, even, strict=True)))
    return [*map(ForOneRow, _copies(stacks, halve, transpose=transpose))]


def _for_head(heads: list[Array], rounded: bool) -> list[PerLayer]:
    return _for_one_row(heads, rounded, transpose=False)


@jax.jit
def _fit_bfloat16(stacks: list[Array]) -> list[Bool[Array, ""]]:
    return [jnp.all(stack == jax.lax.reduce_precision(stack, 8, 7)) for stack in stacks]


# As one program, since compiling one for each shape would take longer than the copying.
@functools.partial(jax.jit, static_argnames=("halve", "transpose"))
def _copies(stacks: list[Array], halve: tuple[bool, ...], transpose: bool) -> list[Array]:
    def copy(stack: Array, halve: bool) -> Array:
        stack = stack.reshape(-1, *stack.shape[-2:])
        stack = stack.mT if transpose else stack
        if not halve:
            return stack
        bits = jax.lax.bitcast_convert_type(jax.lax.reduce_precision(stack.astype(jnp.float32), 8, 7), jnp.uint32)
        first, second = jnp.split(bits, 2, axis=-1)
        return first | second >> 16

    return [*map(copy, stacks, halve)]


def _views(stack: Array) -> tuple[Array, ...]:
    views = tuple(np.asarray(stack).reshape(-1, *stack.shape[-2:]))
    return jax.device_put(views, *stack.devices(), may_alias=True)
