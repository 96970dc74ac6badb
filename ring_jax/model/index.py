"""The addresses that a memory recites its units from."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from ring_jax.platform.sharding import round_up, sharding


class Index(nnx.Module):
    """It starts as shapes. The table is padded with rows of zeros, so that any mesh can split it."""

    def __init__(self, pieces: int, vocabulary: int, embed: int, mesh: Mesh) -> None:
        self.addresses: nnx.Param = nnx.Param(table_of(pieces, embed, mesh))
        # The tokens that a recital can write, sorted. They are the directory's, and are not stored with the tables.
        like = jax.ShapeDtypeStruct((vocabulary,), jnp.int32, sharding=sharding(mesh, (vocabulary,), (None,)))
        self.vocabulary: nnx.Variable = nnx.Variable(like)


def padded(rows: int) -> int:
    return round_up(rows, min(1024, max(8, 1 << max(rows.bit_length() - 6, 0))))


def table_of(rows: int, width: int, mesh: Mesh) -> jax.ShapeDtypeStruct:
    shape = padded(rows), width
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, ("unit", None)))


def zeros_for(like: jax.ShapeDtypeStruct | jax.Array) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)
