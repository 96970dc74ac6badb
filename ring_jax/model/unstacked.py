"""Lets a CPU decode without copying every weight for every token.

`lax.scan` slices a layer out of each stacked matrix. On a TPU the slice fuses into the product. XLA on CPU copies it,
which takes longer than multiplying a few rows by it. Unrolling the layers would cure that, and multiply the compile
time. So each layer gets a view of its own, and a `lax.switch` that holds nothing but the product picks one.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

T = TypeVar("T")


class PerLayer(struct.PyTreeNode):
    """Stands in for a stacked matrix. Inside `scan_layers` it is the matrix of `layer`."""

    matrices: tuple[Float[Array, "inputs outputs"], ...]
    layer: Int[Array, ""] | None = None

    def __getitem__(self, index: Any) -> Array:
        assert self.layer is not None
        return jax.lax.select_n(self.layer, *self.matrices)[index]


def _product(rows: Float[Array, "rows inputs"], matrix: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    """XLA multiplies a single row on one core. As a batch of partial products it goes to a threaded library."""
    if len(rows) > 1:
        return rows @ matrix
    parts = math.gcd(len(matrix), 16)
    return jnp.einsum("rpi,pio->pro", rows.reshape(1, parts, -1), matrix.reshape(parts, -1, matrix.shape[1])).sum(0)


@jax.jit  # Matrices of one shape are then traced once.
def times(x: Float[Array, "*tokens inputs"], weight: PerLayer) -> Float[Array, "*tokens outputs"]:
    rows = x.reshape(-1, x.shape[-1])
    branches = [lambda rows, matrix=matrix: _product(rows, matrix.astype(rows.dtype)) for matrix in weight.matrices]
    return jax.lax.switch(weight.layer, branches, rows).reshape(*x.shape[:-1], -1)


def is_one_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"


def unstacked(layers: T) -> T:
    """Layers on one CPU, with `PerLayer` in place of their matrices. The two share their memory."""

    def split(path: jax.tree_util.KeyPath, stack: Array) -> Array | PerLayer:
        small = any(name in jax.tree_util.keystr(path) for name in ("router", "factor"))
        if small or stack.ndim < 3 or np.prod(stack.shape[1:-2]) > 1:
            return stack
        views = tuple(np.asarray(stack).reshape(-1, *stack.shape[-2:]))
        return PerLayer(jax.device_put(views, *stack.devices(), may_alias=True))

    return jax.tree.map_with_path(split, layers)


def scan_layers(step: Callable[[Any, T, Array], tuple], carry: Any, layers: T, numbers: range, unroll: bool) -> tuple:
    """`lax.scan` of `step(carry, layer, its number)` over layers that are stacked, or `unstacked`."""
    leaves, structure = jax.tree.flatten(layers, is_leaf=lambda node: isinstance(node, PerLayer))

    def body(carry: Any, scanned: tuple[list, Array]) -> tuple:
        slices, row = scanned
        parts = [leaf.replace(layer=row) if part is None else part for leaf, part in zip(leaves, slices, strict=True)]
        return step(carry, jax.tree.unflatten(structure, parts), numbers.start + row)

    stacks = [None if isinstance(leaf, PerLayer) else leaf for leaf in leaves]
    return jax.lax.scan(body, carry, (stacks, jnp.arange(len(numbers))), unroll=unroll)
