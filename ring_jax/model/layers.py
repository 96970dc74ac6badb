"""The frozen building blocks, and `Init`, through which every module gets its parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ring_jax.model.backends.per_layer import product
from ring_jax.model.config import ACTIVATIONS, Activation, Architecture
from ring_jax.parallel.sharding import Axes

Init = Callable[[str, tuple[int, ...], Axes], nnx.Param]
"""Gives the parameter with this name, shape and logical axes: from a checkpoint, or as a bare shape."""

Hidden = Float[Array, "batch length embed"]


class LowRank(nnx.Module):
    """Stands in for a matrix, and adds `scale * a @ b` to it. With a batch axis, each row has factors of its own."""

    def __init__(self, matrix: nnx.Param, a: Array, b: Array, scale: float) -> None:
        self.matrix, self.factor_a, self.factor_b, self.scale = matrix, nnx.LoRAParam(a), nnx.LoRAParam(b), scale


def project(x: Array, weight: nnx.Param | LowRank, bias: nnx.Param | None = None) -> Array:
    """A linear map in the activations' precision, whatever the precision of the stored weight."""
    if isinstance(weight, LowRank):
        a, b = (factor[...].astype(x.dtype) for factor in (weight.factor_a, weight.factor_b))
        return project(x, weight.matrix, bias) + weight.scale * (x @ a) @ b
    y = product(x, weight.get_value())
    return y if bias is None else y + bias[...].astype(x.dtype)


def gated_mlp(
    x: Float[Array, "*tokens embed"], gate: nnx.Param, up: nnx.Param, down: nnx.Param, *, activation: Activation
) -> Float[Array, "*tokens embed"]:
    return project(activation(project(x, gate)) * project(x, up), down)


def normalised(x: Array, epsilon: float) -> Array:
    """In float32, with a root mean square of 1."""
    y = x.astype(jnp.float32)
    return y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, name: str, size: int, arch: Architecture, init: Init) -> None:
        self.scale = init(name, (size,), (None,))
        self.epsilon, self.adds_one = arch.norm_epsilon, arch.norms_add_one

    def __call__(self, x: Array) -> Array:
        y = normalised(x, self.epsilon)
        if self.adds_one:  # In bfloat16, the sum would lose most of a small weight.
            return (y * (1 + self.scale[...].astype(jnp.float32))).astype(x.dtype)
        return y.astype(x.dtype) * self.scale[...].astype(x.dtype)

    def of_heads(self, x: Float[Array, "batch length heads dim"]) -> Float[Array, "batch length heads dim"]:
        """Each head alone, or all together if it is that wide."""
        return self(x.reshape(*x.shape[:2], -1, len(self.scale[...]))).reshape(x.shape)


class MLP(nnx.Module):
    """The base model's MLP. In a layer with experts it is the Basic Expert."""

    def __init__(self, arch: Architecture, init: Init) -> None:
        self.gate = init("gate", (arch.embed, arch.mlp), ("embed", "mlp"))
        self.up = init("up", (arch.embed, arch.mlp), ("embed", "mlp"))
        self.down = init("down", (arch.mlp, arch.embed), ("mlp", "embed"))
        self.activation = arch.activation

    def __call__(self, x: Hidden) -> Hidden:
        return gated_mlp(x, self.gate, self.up, self.down, activation=ACTIVATIONS[self.activation])
