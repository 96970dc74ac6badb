"""The forms that suit an accelerator, or any mesh of devices. Another backend computes the same values."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.config import Activation, Execution
from ring_jax.model.expert_parallel import GroupedMLP, apply_experts, apply_to_chosen, ragged_mlp
from ring_jax.model.layers import Hidden, gated_mlp

T = TypeVar("T")
Weights = tuple[nnx.Param, nnx.Param, nnx.Param]
"""An MLP's gate, up and down."""
Choice = Int[Array, "batch length"]
"""Each token's Knowledge Expert, counted from 1. A token with 0 gets zeros."""


class Backend:
    pads_cheaply = True
    """Whether spare rows and tokens cost less than compiling for more shapes does."""
    unrolls_training = False
    cache_parts = 1
    """Attention reads only those parts of a cache that have been written to."""
    gathers_cheaply = False
    """Whether tokens can be moved between rows, and rows taken from the head, for less than a pass over logits."""
    widens_bfloat16 = False
    """Whether the compiler converts a bfloat16 array to float32 before it slices it."""

    def __init__(self, execution: Execution, activation: Activation) -> None:
        self.execution, self.mesh, self.activation = execution, execution.mesh, activation

    @property
    def cache_dtype(self) -> jax.typing.DTypeLike:
        return self.execution.dtype

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For a training step."""
        return {}

    def checkpointed(self, layer: Callable[..., T]) -> Callable[..., T]:
        """A layer, with the choice of what its backward pass keeps and what it computes again."""
        return jax.checkpoint(layer, prevent_cse=False) if self.execution.remat else layer

    def for_decoding(self, layers: T) -> T:
        """Stacked layers, in the form that is quickest for a few tokens at a time."""
        return layers

    def for_one_row(self, layers: T, head: Float[Array, "vocab embed"]) -> tuple[T, Any]:
        """The same for one token at a time, and a `PerLayer` in place of the head if that is quicker."""
        return self.for_decoding(layers), head

    def drop_decoding_copies(self) -> None:
        """Frees whatever `for_decoding` has kept, which would add to a training step's peak."""
        self.execution.kept.clear()

    def logits(self, hidden: Hidden, head: Float[Array, "vocab embed"]) -> Float[Array, "batch length vocab"]:
        return jnp.einsum("ble,ve->blv", hidden, head, preferred_element_type=jnp.float32)

    def write_cache(self, write: Callable[..., T], old: T, unforeseen: Int[Array, ""]) -> T:
        """`write(*old)`. `unforeseen` is never negative, which the compiler cannot know."""
        arrays: Any = old

        def unfused(*old: Array) -> Any:
            # XLA on CPU, with one device or several, would fuse the write into the read too, and so copy the whole
            # cache in every layer. It drops an optimization_barrier first, but does not look inside a conditional.
            return jax.lax.cond(unforeseen >= 0, write, lambda *old: old, *old)

        return jax.lax.platform_dependent(*arrays, cpu=unfused, default=write)

    def mlp(self, x: Float[Array, "*tokens embed"], *weights: nnx.Param) -> Float[Array, "*tokens embed"]:
        return gated_mlp(x, *weights, activation=self.activation)

    def one_expert(self, x: Hidden, chosen: Bool[Array, "batch length"], weights: Weights) -> Hidden:
        """Its output for the tokens that chose it, and zeros for the rest."""
        if x.shape[1] == 1:  # Reading the weights is the whole cost, so sorting the tokens gains nothing.
            return jnp.where(chosen[..., None], self.mlp(x, *weights), 0)
        gate, up, down = (weight[...].reshape(1, *weight.shape[-2:]).astype(x.dtype) for weight in weights)
        return apply_to_chosen(x, chosen, gate, up, down, self.mesh, self.grouped_mlp)

    def experts(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        """The gate is one for each expert, or one for all."""
        return self._across_devices(x, choice, weights, self.grouped_mlp)

    def experts_by_row(self, x: Hidden, choice: Choice, weights: Weights) -> Hidden:
        """The same, behind one gate, where all of a row's tokens have one expert."""
        return self.experts(x, choice, weights)

    def grouped_mlp(
        self, x: Float[Array, "tokens embed"], expert: Int[Array, " tokens"], *weights: Any
    ) -> Float[Array, "tokens embed"]:
        """A `GroupedMLP`."""
        return ragged_mlp(x, expert, *weights, activation=self.activation)

    def _across_devices(self, x: Hidden, choice: Choice, weights: Weights, mlp: GroupedMLP) -> Hidden:
        stacks = (weight[...].astype(x.dtype) for weight in weights)
        gate, up, down = (stack.reshape(-1, *stack.shape[-2:]) for stack in stacks)
        return apply_experts(x, choice - 1, gate, up, down, self.mesh, mlp)
