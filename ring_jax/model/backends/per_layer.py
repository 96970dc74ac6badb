"""Lets a CPU decode without copying every weight for every token.

`lax.scan` slices a layer out of each stacked matrix. On a TPU the slice fuses into the product. XLA on CPU copies it,
which takes longer than multiplying a few rows by it. Unrolling the layers would cure that, and multiply the compile
time. So a stack is replaced by a `PerLayer`, which the scan leaves whole. `matrices.py` has its forms.
"""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from ring_jax.model.backends.in_stack import InStack

T = TypeVar("T")


class PerLayer(struct.PyTreeNode):
    """Stands in for a stacked matrix. Inside `scan_layers` it is the matrix of `layer`."""

    matrices: Any
    experts: int = struct.field(pytree_node=False, default=1)
    """How many matrices each layer has."""
    layer: Int[Array, ""] | None = None

    def of_expert(self, expert: Int[Array, ""]) -> Self:
        assert self.layer is not None
        return self if self.experts == 1 else self.replace(layer=self.experts * self.layer + expert, experts=1)

    def times(self, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        raise NotImplementedError


def product(x: Float[Array, "*tokens inputs"], matrix: Array | PerLayer | InStack) -> Float[Array, "*tokens outputs"]:
    """A lone Knowledge Expert's matrices have a leading axis of one."""
    matrix = matrix[...] if isinstance(matrix, InStack) else matrix
    return _times(x, matrix) if isinstance(matrix, PerLayer) else x @ matrix.reshape(matrix.shape[-2:]).astype(x.dtype)


@jax.jit  # Matrices of one shape are then traced once.
def _times(x: Float[Array, "*tokens inputs"], weight: PerLayer) -> Float[Array, "*tokens outputs"]:
    return weight.times(x.reshape(-1, x.shape[-1])).astype(x.dtype).reshape(*x.shape[:-1], -1)


def scan_layers(
    step: Callable[[Any, T, Array], tuple], carry: Any, layers: T, numbers: range, *, unroll: bool, widens: bool
) -> tuple:
    """`lax.scan` of `step(carry, layer, its number)` over layers that are stacked, or stood in for.

    A compiler that `widens` bfloat16 would make a float32 copy of each whole stack before the loop. So such a stack is
    indexed inside it, behind a barrier that keeps the conversion there.
    """
    leaves, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, PerLayer | InStack))

    def kept_whole(leaf: Any) -> bool:
        stood_in = isinstance(leaf, PerLayer | InStack)
        return stood_in or (widens and not unroll and leaf.dtype == jnp.bfloat16 and leaf.ndim > 2)

    def of_layer(leaf: Any, row: Array) -> Any:
        if isinstance(leaf, PerLayer | InStack):
            return leaf.replace(layer=row)
        stack, row = jax.lax.optimization_barrier((leaf, row))
        return stack[row]

    def body(carry: Any, scanned: tuple[list, Array]) -> tuple:
        slices, row = scanned
        parts = [of_layer(leaf, row) if part is None else part for leaf, part in zip(leaves, slices, strict=True)]
        return step(carry, jax.tree.unflatten(structure, parts), numbers.start + row)

    stacks = [None if kept_whole(leaf) else leaf for leaf in leaves]
    return jax.lax.scan(body, carry, (stacks, jnp.arange(len(numbers))), unroll=unroll)
