"""What an addressed run learns beside its experts: a finder that names units, and addresses that recite them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, UInt8

from ring_jax.platform.sharding import round_up, sharding

FINDER_WIDTH = 2048
Codes = UInt8[Array | np.ndarray, "*question word bytes"]
"""A word's code is `FINDER_WIDTH` bits. A row of zeros is padding."""

LEAST_SHARE = 0.1
"""If no unit holds this share of a request's weight, none is worth reciting to find out whether it answers."""

# A unit's row gives its own words 0.5 or more, and any other word noise with a spread of about 0.1.
_LEAST_MATCH, _SHARPNESS = 0.45, 40.0


class Index(nnx.Module):
    """It starts as shapes. Both tables are padded with rows of zeros, so that any mesh can split them."""

    def __init__(self, units: int, pieces: int, vocabulary: int, embed: int, mesh: Mesh) -> None:
        self.finder: nnx.Param = nnx.Param(_table(units, FINDER_WIDTH, mesh))
        self.addresses: nnx.Param = nnx.Param(_table(pieces, embed, mesh))
        # The tokens that a recital can write, sorted. They are the directory's, and are not stored with the tables.
        like = jax.ShapeDtypeStruct((vocabulary,), jnp.int32, sharding=sharding(mesh, (vocabulary,), (None,)))
        self.vocabulary: nnx.Variable = nnx.Variable(like)


def padded(rows: int) -> int:
    return round_up(rows, min(1024, max(8, 1 << max(rows.bit_length() - 6, 0))))


def _table(rows: int, width: int, mesh: Mesh) -> jax.ShapeDtypeStruct:
    shape = padded(rows), width
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, ("unit", None)))


def features(codes: Codes) -> Float[Array | np.ndarray, "*question word width"]:
    """Unit vectors. Those of different words are nearly at right angles."""
    bits = codes.__array_namespace__().unpackbits(codes, axis=-1)
    return (2 * bits.astype(np.float32) - 1) * np.float32(FINDER_WIDTH**-0.5)


def unit_scores(
    finders: Sequence[Float[Array, "_ width"]], codes: Codes
) -> tuple[Float[Array, "question unit"], Float[Array, " question"]]:
    """Each word attends to the units that it matches, and counts for less the more of them there are.

    It also returns each question's total weight, which no score can reach.
    Several finders are read as one, so that a word is as rare as it is in all their corpora.
    """
    words = features(codes)
    match = jnp.concatenate([jnp.einsum("qwf,uf->qwu", words, rows) for rows in finders], axis=-1)
    real = codes.any(-1, keepdims=True)
    holds = real * jax.nn.sigmoid(_SHARPNESS * (match - _LEAST_MATCH))
    rarity = jnp.log((match.shape[-1] + 1) / (holds.sum(-1, keepdims=True) + 0.5))
    return jnp.sum(jax.lax.stop_gradient(rarity) * holds * match, axis=1), jnp.sum(real * rarity, axis=(1, 2))
