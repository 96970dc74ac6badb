"""What the forward and backward kernels share: their settings, and the arithmetic of one tile."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.mask import MaskRule, Tokens

LANES = 128
TOKEN_FIELDS = len(Tokens._fields)


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """Everything that is fixed at trace time."""

    rule: MaskRule
    block_size: int
    interpret: bool | pltpu.InterpretParams


def kv_head_of(head: Int[Array, ""], group: int) -> Int[Array, ""]:
    """The key and value head that serves a query head."""
    # Not `//`: its sign correction asks for the local chip's generation, which fails when compiling without a TPU.
    return lax.div(head, jnp.int32(group))


def stack_tokens(tokens: Tokens) -> Int[Array, "field token"]:
    """Lays the rows end to end in one array, so that a block's tokens arrive in one DMA."""
    return jnp.stack([field.reshape(-1).astype(jnp.int32) for field in tokens])


def tokens_across(stacked: Int[Array, "field block"]) -> Tokens:
    """The tokens that index a tile's columns."""
    return _spread(*(stacked[i : i + 1, :] for i in range(TOKEN_FIELDS)))


def tokens_down(stacked: Int[Array, "block field"]) -> Tokens:
    """The tokens that index a tile's rows. They come transposed, because moving lanes to sublanes is slow."""
    return _spread(*(stacked[:, i : i + 1] for i in range(TOKEN_FIELDS)))


def _spread(*fields: Int[Array, "#block #block"]) -> Tokens:
    # Broadcast before comparing: Mosaic keeps booleans in mask registers, which have no broadcast.
    position, segment, is_context = (jnp.broadcast_to(field, (field.size, field.size)) for field in fields)
    return Tokens(position, segment, is_context != 0)


def matmul(
    a: Float[Array, "_ _"], b: Float[Array, "_ _"], *, contract: tuple[int, int] = (1, 0)
) -> Float[Array, "_ _"]:
    """Contracts one axis of each operand, multiplying in `b`'s dtype and accumulating in float32."""
    # Always explicit: Mosaic rejects bf16 operands under an ambient `jax.default_matmul_precision("highest")`.
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, axes, precision=precision, preferred_element_type=jnp.float32)
