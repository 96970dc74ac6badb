"""The addresses that a memory recites its units from."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ring_jax.parallel.sharding import round_up, sharding


class AddressTable(nnx.Module):
    """It starts as shapes. The table is padded with rows of zeros, so that any mesh can split it."""

    def __init__(self, pieces: int, vocabulary: int, width: int, mesh: Mesh) -> None:
        self.addresses: nnx.Param = nnx.Param(table_of(pieces, width, mesh))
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


def widened(addresses: Float[Array, "*rows width"], embed: int) -> Float[Array, "*rows embed"]:
    """Through a projection that is random and fixed, so that it need not be stored. It keeps their lengths, nearly."""
    width = addresses.shape[-1]
    if width == embed:
        return addresses
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"addresses").digest(-(-width * embed // 8)), np.uint8))
    signs = 2 * jnp.asarray(bits[: width * embed].reshape(width, embed), jnp.float32) - 1
    return jnp.matmul(addresses, signs, precision="highest") * embed**-0.5
