"""What the forward and backward kernels share: their settings, and the arithmetic of one tile."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.mask import MaskRule, Tokens
from pallas_kernels.products import matmul

LANES = 128


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """Everything that is fixed at trace time."""

    rule: MaskRule
    block_size: int
    interpret: bool | pltpu.InterpretParams
    heads_at_once: int
    """The query heads in a *team*, which one grid step serves. They share a key head, and so the tile's mask."""
    panel: int
    """How many blocks of keys have their gradients in VMEM at once."""


def divide(index: Int[Array, ""], divisor: int) -> Int[Array, ""]:
    # Not `//`: its sign correction asks for the local chip's generation, which fails when compiling without a TPU.
    return lax.div(index, jnp.int32(divisor))


def stack_tokens(tokens: Tokens) -> Int[Array, "field token"]:
    """Lays the rows end to end in one array, so that a block's tokens arrive in one DMA."""
    return jnp.stack([field.reshape(-1).astype(jnp.int32) for field in tokens if field is not None])


def visible_in_tile(
    query_tokens: Int[Array, "field query"], key_tokens: Int[Array, "key field"], rule: MaskRule
) -> Bool[Array, "key query"]:
    """A tile's mask.

    Queries run along the lanes. The softmax then reduces over sublanes, which is cheaper, and its statistics are rows,
    which take no padding. The keys' tokens come already transposed, to match.
    """
    query = Tokens(*(query_tokens[i : i + 1] for i in range(len(query_tokens))))
    key = Tokens(*(key_tokens[:, i : i + 1] for i in range(len(query_tokens))))
    return rule.visible(*(side._replace(is_context=side.is_context != 0) for side in (query, key)))


def masked_scores(
    q: Float[Array, "query dim"], k: Float[Array, "key dim"], visible: Bool[Array, "key query"]
) -> Float[Array, "key query"]:
    return jnp.where(visible, matmul(k, q, contract=(1, 1)) * q.shape[-1] ** -0.5, -jnp.inf)
