"""A matrix product in which each row has one matrix of a stack, or none.

`lax.ragged_dot` on a GPU multiplies every row by every matrix, and masks the results. Here a tile of rows reads only
the matrices that its own rows chose. Rows may come in any order, but the work is least when like ones stand together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float, Int

from pallas_kernels.products import SAVED, matmul
from pallas_kernels.schedule import Visits, list_visits

_NONE = -1
FEW_ROWS = 256
"""Up to this many are not worth sorting."""


class Tiling(NamedTuple):
    """A program computes `down` by `across` of the result, and sums over `deep` at once."""

    down: int
    across: int
    deep: int
    warps: int
    stages: int

    def params(self, dtype: Any) -> pltriton.CompilerParams:
        stages = self.stages if dtype == jnp.bfloat16 else 1  # Each stage holds its tiles in shared memory.
        return pltriton.CompilerParams(num_warps=self.warps, num_stages=stages)


_LARGE = Tiling(128, 128, 64, warps=4, stages=3)
# With few rows, reading the matrix is the whole cost, and narrow tiles spread that over more of the chip.
_SMALL = Tiling(16, 32, 128, warps=4, stages=4)


@functools.partial(jax.jit, static_argnames="interpret")
def grouped_product(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "group inputs outputs"],
    groups: Int[Array, " rows"],
    *,
    interpret: bool = False,
) -> Float[Array, "rows outputs"]:
    """`x[i] @ matrices[groups[i]]` for each row, or zeros where there is no such matrix. It is differentiable."""
    groups = jnp.where((groups >= 0) & (groups < len(matrices)), groups, _NONE).astype(jnp.int32)
    return _product(interpret, x, matrices, groups)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(interpret: bool, x: Array, matrices: Array, groups: Array) -> Array:
    return _product_forward(interpret, x, matrices, groups)[0]


def _product_forward(interpret: bool, x: Array, matrices: Array, groups: Array) -> tuple[Array, tuple[Array, ...]]:
    return checkpoint_name(_by_rows(x, matrices, groups, False, interpret), SAVED), (x, matrices, groups)


def _product_backward(interpret: bool, saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    x, matrices, groups = saved
    return _by_rows(d_out, matrices, groups, True, interpret), _by_groups(x, d_out, groups, matrices, interpret), None


_product.defvjp(_product_forward, _product_backward)


def _window(ref: Any, place: tuple, sides: tuple[int, ...], rows: Array | None = None) -> tuple[Any, Any]:
    """A tile, and the mask that leaves out what is past the matrix's edges or not among `rows`.

    `place` counts tiles down and across, after the number of the matrix if `ref` is a stack.
    """
    masks, slices = [] if rows is None else [rows[:, None]], []
    for axis, (block, side, size) in enumerate(zip(place[-2:], sides, ref.shape[-2:], strict=True)):
        slices.append(pl.ds(block * side, side))
        if size % side:
            masks.append(jnp.expand_dims(block * side + jnp.arange(side) < size, 1 - axis))
    mask = jnp.broadcast_to(functools.reduce(jnp.logical_and, masks), sides) if masks else None
    return ref.at[*place[:-2], *slices], mask


def _load(ref: Any, place: tuple, sides: tuple[int, int], rows: Array | None = None) -> Array:
    window, mask = _window(ref, place, sides, rows)
    return pltriton.load(window, mask=mask, other=None if mask is None else 0)


def _store(ref: Any, place: tuple, tile: Array) -> None:
    window, mask = _window(ref, place, tile.shape)
    pltriton.store(window, tile.astype(ref.dtype), mask=mask)


def _padded(groups: Array, multiple: int) -> Array:
    return jnp.pad(groups, (0, -len(groups) % multiple), constant_values=_NONE)


def _by_rows(x: Array, matrices: Array, groups: Array, transposed: bool, interpret: bool) -> Array:
    """The product itself. `transposed` is of each matrix."""
    tiling, outputs = _SMALL if len(x) <= FEW_ROWS else _LARGE, matrices.shape[1 if transposed else 2]
    down, across, deep = tiling[:3]

    def kernel(x_ref: Any, matrices_ref: Any, groups_ref: Any, out_ref: Any) -> None:
        columns, rows = pl.program_id(0), pl.program_id(1)
        own = groups_ref[pl.ds(rows * down, down)]

        def add_group(group: Array, total: Array) -> Array:
            chosen = own == group

            def add(part: Array, total: Array) -> Array:
                left = _load(x_ref, (rows, part), (down, deep), chosen)
                if transposed:
                    right = _load(matrices_ref, (group, columns, part), (across, deep))
                    return total + matmul(left, right, contract=(1, 1))
                return total + matmul(left, _load(matrices_ref, (group, part, columns), (deep, across)))

            return lax.fori_loop(0, chosen.astype(jnp.int32).max() * pl.cdiv(x.shape[1], deep), add, total)

        lowest = jnp.where(own == _NONE, len(matrices), own).min()
        total = lax.fori_loop(lowest, own.max() + 1, add_group, jnp.zeros((down, across), jnp.float32))
        _store(out_ref, (rows, columns), total)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        grid=(pl.cdiv(outputs, across), pl.cdiv(len(x), down)),
        compiler_params=tiling.params(x.dtype),
        interpret=interpret,
        name="grouped_product",
    )(x, matrices, _padded(groups, down))


def _by_groups(x: Array, d_out: Array, groups: Array, matrices: Array, interpret: bool) -> Array:
    """Each matrix's gradient, from the tiles of rows in which some row chose it."""
    down, across, deep = _LARGE[:3]
    groups, (count, inputs, outputs) = _padded(groups, deep), matrices.shape
    visits = list_visits((groups.reshape(-1, deep) == jnp.arange(count)[:, None, None]).any(-1))

    def kernel(x_ref: Any, d_out_ref: Any, groups_ref: Any, visits: Visits, out_ref: Any) -> None:
        columns, rows, group = map(pl.program_id, range(3))

        def add(step: Array, total: Array) -> Array:
            part = visits.blocks[group, step]
            chosen = groups_ref[pl.ds(part * deep, deep)] == group
            left = _load(x_ref, (part, rows), (deep, down), chosen)
            return total + matmul(left, _load(d_out_ref, (part, columns), (deep, across), chosen), contract=(0, 0))

        total = lax.fori_loop(0, visits.total[group], add, jnp.zeros((down, across), jnp.float32))
        _store(out_ref, (group, rows, columns), total)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(matrices.shape, matrices.dtype),
        grid=(pl.cdiv(outputs, across), pl.cdiv(inputs, down), count),
        compiler_params=_LARGE.params(x.dtype),
        interpret=interpret,
        name="grouped_product_gradient",
    )(x, d_out, groups, visits)
