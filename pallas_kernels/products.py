"""The matrix product of two tiles, as every kernel takes it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

SAVED = "pallas_product"
"""The name of the GPU kernels' results, by which a `jax.checkpoint` policy can keep them."""


def matmul(
    a: Float[Array, "_ _"], b: Float[Array, "_ _"], *, contract: tuple[int, int] = (1, 0)
) -> Float[Array, "_ _"]:
    """Contracts one axis of each operand, accumulating in float32."""
    # Always explicit: Mosaic rejects bf16 operands under an ambient `jax.default_matmul_precision("highest")`.
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a, b, axes, precision=precision, preferred_element_type=jnp.float32)
