"""Lets a CPU decode without copying every weight for every token.

`lax.scan` slices a layer out of each stacked matrix. On a TPU the slice fuses into the product. XLA on CPU copies it,
which takes longer than multiplying a few rows by it. Unrolling the layers would cure that, and multiply the compile
time. So each layer gets a view of its own, and a `lax.switch` that holds nothing but the product picks one.

XLA on CPU also repacks the right operand of every product. So a small model's views are of a transposed copy, which
can be the left operand. That is two to three times as quick for a few rows.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from ring_jax.model.backends.in_stack import InStack

T = TypeVar("T")

_MOST_BYTES_COPIED = 3 * 10**9
_FEW_ROWS = 64


class PerLayer(struct.PyTreeNode):
    """Stands in for a stacked matrix. Inside `scan_layers` it is the matrix of `layer`."""

    matrices: tuple[Float[Array, "_ _"], ...]
    transposed: bool = struct.field(pytree_node=False, default=False)
    experts: int = struct.field(pytree_node=False, default=1)
    """How many matrices each layer has."""
    layer: Int[Array, ""] | None = None

    def of_expert(self, expert: Int[Array, ""]) -> "PerLayer":
        assert self.layer is not None
        return self if self.experts == 1 else self.replace(layer=self.experts * self.layer + expert, experts=1)

    def __getitem__(self, index: Any) -> Array:
        assert self.layer is not None
        matrix = jax.lax.select_n(self.layer, *self.matrices)
        return (matrix.T if self.transposed else matrix)[index]


def times_transposed(x: Float[Array, "*rows inputs"], matrix: Float[Array, "outputs inputs"], **options: Any) -> Array:
    """`x @ matrix.T` on a CPU, which repacks whichever of the two is cheaper."""
    if math.prod(x.shape[:-1]) > _FEW_ROWS:
        return jnp.einsum("...i,oi->...o", x, matrix, **options)
    # Without the barrier, XLA would move the transpose back inside the product.
    return jnp.moveaxis(jax.lax.optimization_barrier(jnp.einsum("oi,...i->o...", matrix, x, **options)), 0, -1)


def _product(rows: Float[Array, "rows inputs"], matrix: Array, transposed: bool) -> Float[Array, "rows outputs"]:
    """XLA multiplies a single row on one core. As a batch of partial products it goes to a threaded library."""
    if len(rows) > 1:
        return times_transposed(rows, matrix) if transposed else rows @ matrix
    parts = matrix.reshape(math.gcd(len(matrix), 16), -1, matrix.shape[1])
    if transposed:
        return jnp.einsum("poi,pi->po", parts, jnp.repeat(rows, len(parts), axis=0)).reshape(1, -1)
    return jnp.einsum("rpi,pio->pro", rows.reshape(1, len(parts), -1), parts).sum(0)


def product(x: Float[Array, "*tokens inputs"], matrix: Array | PerLayer | InStack) -> Float[Array, "*tokens outputs"]:
    """A lone Knowledge Expert's matrices have a leading axis of one."""
    matrix = matrix[...] if isinstance(matrix, InStack) else matrix
    return _times(x, matrix) if isinstance(matrix, PerLayer) else x @ matrix.reshape(matrix.shape[-2:]).astype(x.dtype)


@jax.jit  # Matrices of one shape are then traced once.
def _times(x: Float[Array, "*tokens inputs"], weight: PerLayer) -> Float[Array, "*tokens outputs"]:
    rows, of_rows = x.reshape(-1, x.shape[-1]), functools.partial(_product, transposed=weight.transposed)
    branches = [lambda rows, matrix=matrix: of_rows(rows, matrix.astype(rows.dtype)) for matrix in weight.matrices]
    return jax.lax.switch(weight.layer, branches, rows).reshape(*x.shape[:-1], -1)


def _views(stack: Array) -> tuple[Array, ...]:
    views = tuple(np.asarray(stack).reshape(-1, *stack.shape[-2:]))
    return jax.device_put(views, *stack.devices(), may_alias=True)


@jax.jit  # As one program, since compiling one for each shape would take longer than the copying.
def _transposed(stacks: list[Array]) -> list[Array]:
    return [stack.mT for stack in stacks]


def _copy(stacks: list[Array], copies: dict[int, PerLayer]) -> None:
    """An array never changes, so models that share it share its copy, which lasts no longer than it does."""
    new = [stack for stack in stacks if id(stack) not in copies]
    for stack, copy in zip(new, _transposed(new), strict=True):
        copies[id(stack)] = PerLayer(_views(copy), transposed=True)
        weakref.finalize(stack, copies.pop, id(stack), None)


def _is_matrices(path: jax.tree_util.KeyPath, stack: Array) -> bool:
    small = any(name in jax.tree_util.keystr(path) for name in ("router", "factor"))
    return not small and stack.ndim >= 3


def unstacked(layers: T, copies: dict[int, PerLayer]) -> T:
    """Layers on one CPU, with `PerLayer` in place of their matrices. If they are large, the two share their memory."""
    stacks = [stack for path, stack in jax.tree.leaves_with_path(layers) if _is_matrices(path, stack)]
    if copied := sum(stack.nbytes for stack in stacks) <= _MOST_BYTES_COPIED:
        _copy(stacks, copies)

    def split(path: jax.tree_util.KeyPath, stack: Array) -> Array | PerLayer:
        if not _is_matrices(path, stack):
            return stack
        return (copies[id(stack)] if copied else PerLayer(_views(stack))).replace(experts=math.prod(stack.shape[1:-2]))

    return jax.tree.map_with_path(split, layers)


def scan_layers(step: Callable[[Any, T, Array], tuple], carry: Any, layers: T, numbers: range, unroll: bool) -> tuple:
    """`lax.scan` of `step(carry, layer, its number)` over layers that are stacked, or `unstacked`."""
    leaves, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, PerLayer | InStack))

    def body(carry: Any, scanned: tuple[list, Array]) -> tuple:
        slices, row = scanned
        parts = [leaf.replace(layer=row) if part is None else part for leaf, part in zip(leaves, slices, strict=True)]
        return step(carry, jax.tree.unflatten(structure, parts), numbers.start + row)

    stacks = [None if isinstance(leaf, PerLayer | InStack) else leaf for leaf in leaves]
    return jax.lax.scan(body, carry, (stacks, jnp.arange(len(numbers))), unroll=unroll)
