"""Coarse grids for what CPT learns. A checkpoint stores a parameter that lies on its grid in one byte a number."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ring_jax.model.decoder import Decoder

_WEIGHT_STEP = 1 / 8
"""Of an expert's difference from the base model, as a share of the root mean square of the base's weights."""
_ADDRESS_STEP = 0.04
"""The length of an address whose numbers are all one step."""


class Grid(NamedTuple):
    origin: Array | float
    step: float

    @jax.jit
    def counted(self, x: Array) -> Array:
        return jnp.round((x - _in_bfloat16(self.origin)) / self.step).clip(-127, 127).astype(jnp.int8)

    @jax.jit
    def at(self, steps: Array) -> Array:
        """In bfloat16's precision, so that every kind of hardware has the same weights."""
        return _in_bfloat16(_in_bfloat16(self.origin) + steps * jnp.float32(self.step))

    def nearest(self, x: Array) -> Array:
        return self.at(self.counted(x))


def _in_bfloat16(x: Array | float) -> Array:
    return jax.lax.reduce_precision(jnp.asarray(x, jnp.float32), 8, 7)


def _power_of_two(x: float) -> float:
    return 2.0 ** round(math.log2(x))


def of_addresses(width: int) -> Grid:
    return Grid(0.0, _power_of_two(_ADDRESS_STEP / width**0.5))


def origin_of(name: str, model: Decoder) -> Array | float:
    return 0.0 if name == "addresses" else getattr(model.upper.mlp, name.removeprefix("memory_"))[...][:, None]


def grids_of(model: Decoder) -> dict[str, Grid]:
    """By the parameters' names."""
    if model.address_table is None:
        return {}
    grids = {"addresses": of_addresses(model.address_table.addresses.shape[1])}
    for name in ("memory_up", "memory_down"):
        size = jnp.sqrt(jnp.mean(_in_bfloat16(origin := origin_of(name, model)) ** 2))
        grids[name] = Grid(origin, _power_of_two(_WEIGHT_STEP * float(size)))
    return grids
