"""The forms that suit NVIDIA GPUs, where XLA computes all of a ragged product and copies what a kernel is to read."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.gpu.grouped import FEW_ROWS, grouped_product
from pallas_kernels.products import SAVED
from ring_jax.model.backends.generic import Backend, Choice, T, Weights
from ring_jax.model.backends.in_stack import InStack
from ring_jax.model.expert_parallel import in_expert_order
from ring_jax.model.layers import Hidden

_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, jax.checkpoint_policies.save_only_these_names(SAVED)
)


class GPU(Backend):
    def checkpointed(self, layer: Callable[..., T]) -> Callable[..., T]:
        """Even with room to keep them, the values between products are quicker to compute again than to read."""
        return jax.checkpoint(layer, prevent_cse=False, policy=None if self.execution.remat else _PRODUCTS)

    def for_decoding(self, layers: T) -> T:
        """Experts train in float32, which is twice as much to read. On one GPU they are also left in their stacks."""

        def prepared(path: jax.tree_util.KeyPath, stack: Any) -> Any:
            name = jax.tree_util.keystr(path)
            if isinstance(stack, InStack) or stack.ndim < 3 or not any(one in name for one in ("experts", "mlp")):
                return stack
            if "router" in name or "factor" in name:
                return stack
            return InStack(self._rounded(stack)) if self.mesh.size == 1 else self._rounded(stack)

        return jax.tree.map_with_path(prepared, layers, is_leaf=lambda node: isinstance(node, InStack))

    def _rounded(self, stack: Array) -> Array:
        """An array never changes, so models that share it share its copy, which lasts no longer than it does."""
        if stack.dtype == self.execution.dtype:
            return stack
        if id(stack) not in (copies := self.execution.kept):
            copies[id(stack)] = stack.astype(self.execution.dtype)
            weakref.finalize(stack, copies.pop, id(stack), None)
        return copies[id(stack)]

    def one_expert(self, x: Hidden, chosen: Bool[Array, "batch length"], weights: Weights) -> Hidden:
        if _in_stacks(weights):
            return self._from_stacks(x, chosen - 1, weights)
        return super().one_expert(x, chosen, weights)

    def experts(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        return self._from_stacks(x, choice - 1, weights) if _in_stacks(weights) else super().experts(x, choice, weights)

    def experts_by_row(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        return self._across_devices(x, choice, weights, self._unsorted)

    def grouped_mlp(
        self, x: Float[Array, "tokens embed"], expert: Int[Array, " tokens"], *weights: Any
    ) -> Float[Array, "tokens embed"]:
        mlp = self._unsorted if len(x) <= FEW_ROWS else functools.partial(in_expert_order, self._unsorted)
        return mlp(x, expert, *weights)

    def _from_stacks(self, x: Hidden, expert: Int[Array, "batch length"], weights: Weights) -> Hidden:
        stacks = (weight.get_value() for weight in weights)
        return self.grouped_mlp(x.reshape(-1, x.shape[-1]), expert.ravel(), *stacks).reshape(x.shape)

    def _unsorted(
        self, x: Float[Array, "tokens embed"], expert: Int[Array, " tokens"], gate: Any, up: Any, down: Any
    ) -> Float[Array, "tokens embed"]:
        def times(x: Array, weight: Array | InStack) -> Array:
            stack, layer = (weight.stack, weight.layer) if isinstance(weight, InStack) else (weight[None], 0)
            assert layer is not None
            count = math.prod(stack.shape[1:-2])  # A gate that all the experts share has a count of 1.
            groups = jnp.where(expert >= 0, count * layer + jnp.minimum(expert, count - 1), -1)
            matrices = stack.reshape(-1, *stack.shape[-2:])
            return grouped_product(x, matrices, groups, interpret=self.execution.interprets)

        return times(self.activation(times(x, gate)) * times(x, up), down)


def _in_stacks(weights: Weights) -> bool:
    return all(isinstance(weight.get_value(), InStack) for weight in weights)
