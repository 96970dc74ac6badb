"""The forms that suit one CPU device, where XLA copies what it slices and computes all of a ragged product."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from ring_jax.model.backends import matrices
from ring_jax.model.backends.generic import Backend, Choice, T, Weights
from ring_jax.model.backends.per_layer import PerLayer
from ring_jax.model.layers import Hidden, project

_CHUNK, _FEWEST_ROWS = 128, 8


class OneCPU(Backend):
    pads_cheaply = False
    unrolls_training = True  # A scan would copy all that it saves for the backward pass.
    cache_parts = 4
    gathers_cheaply = True
    widens_bfloat16 = True

    @property
    def cache_dtype(self) -> jax.typing.DTypeLike:
        """To write one token to a cache in bfloat16, XLA would convert all of it and back."""
        return jnp.float32

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_cpu_prefer_vector_width": 512}  # Where there is AVX-512, XLA would still keep to 256 bits.

    def for_decoding(self, layers: T) -> T:
        return matrices.for_decoding(layers, self.execution, one_row=False)

    def for_one_row(self, layers: T, head: Float[Array, "vocab embed"]) -> tuple[T, Any]:
        layers = matrices.for_decoding(layers, self.execution, one_row=True)
        return layers, matrices.head_for_one_row(head, self.execution)

    def logits(self, hidden: Hidden, head: Float[Array, "vocab embed"]) -> Float[Array, "batch length vocab"]:
        return matrices.times_transposed(hidden, head, preferred_element_type=jnp.float32)

    def one_expert(self, x: Hidden, chosen: Bool[Array, "batch length"], weights: Weights) -> Hidden:
        if isinstance(weights[0].get_value(), PerLayer):
            return self._in_chunks(x, chosen, weights)
        return jnp.where(chosen[..., None], self.mlp(x, *weights), 0)

    def experts(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        decoding = isinstance(weights[-1].get_value(), PerLayer)
        return self._in_turn(x, choice, weights) if decoding else super().experts(x, choice, weights)

    def experts_by_row(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        up, down = (weight[...][choice[:, 0] - 1].astype(x.dtype) for weight in weights[1:])
        return (self.activation(project(x, weights[0])) * (x @ up)) @ down

    def _in_turn(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        """Several experts, in decoding. Only those that some token chose are read."""

        def add(expert: Array, y: Hidden) -> Hidden:
            own, chosen = [nnx.Param(weight.get_value().of_expert(expert)) for weight in weights], choice == expert + 1
            return jax.lax.cond(chosen.any(), lambda: jnp.where(chosen[..., None], self.mlp(x, *own), y), lambda: y)

        return jax.lax.fori_loop(0, weights[-1].get_value().experts, add, jnp.zeros_like(x))

    def _in_chunks(self, x: Hidden, chosen: Bool[Array, "batch length"], weights: Weights) -> Hidden:
        """One expert, in decoding. If no token chose it, it is not even read."""
        rows, order = x.reshape(-1, x.shape[-1]), jnp.argsort(~chosen.ravel())

        def fill(y: Array, some: Array) -> Array:
            return y.at[some].set(self.mlp(rows[some], *weights), unique_indices=True) if some.size else y

        y = jnp.zeros_like(rows)
        if len(rows) > _CHUNK:
            chunks = order.reshape(-1, math.gcd(len(rows), _CHUNK))
            y = jax.lax.fori_loop(0, -(-chosen.sum() // chunks.shape[1]), lambda i, y: fill(y, chunks[i]), y)
        else:
            # Few rows take one product, since each reads the whole matrix. Only a step, run often, is worth four sizes.
            size = max(_FEWEST_ROWS, -(-len(rows) // 4)) if x.shape[1] == 1 else len(rows)
            branches = [lambda y, end=end: fill(y, order[:end]) for end in range(0, len(rows) + size, size)]
            y = jax.lax.switch(-(-chosen.sum() // size), branches, y)
        return jnp.where(chosen[..., None], y.reshape(x.shape), 0)
