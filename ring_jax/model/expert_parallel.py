"""Sends each token to the device that holds its Knowledge Expert, and back.

Tokens are gathered along the `expert` axis, every device multiplies those of its own experts in a grouped product,
and a reduce-scatter returns the results. There is no capacity, so no token is dropped however uneven the routing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.config import Activation
from ring_jax.model.layers import Hidden
from ring_jax.parallel.sharding import RULES, partition

GroupedMLP = Callable[..., Float[Array, "tokens embed"]]
"""`(x, expert, gate, up, down)` on one device. A token whose expert is -1 gets zeros. One gate may serve them all."""


def in_expert_order(
    mlp: GroupedMLP, x: Float[Array, "tokens embed"], expert: Int[Array, " tokens"], *weights: Any
) -> Float[Array, "tokens embed"]:
    """Runs `mlp` on the tokens sorted by expert, with those that have none last."""
    order = jnp.argsort(expert.astype(jnp.uint32))
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return mlp(x.at[order].get(unique_indices=True), expert[order], *weights).at[places].get(unique_indices=True)


def ragged_mlp(
    x: Float[Array, "tokens embed"],
    expert: Int[Array, " tokens"],
    *weights: Array,
    activation: Activation = jax.nn.silu,
) -> Float[Array, "tokens embed"]:
    def of_sorted(x: Array, expert: Array, gate: Array, up: Array, down: Array) -> Array:
        sizes, ours = jnp.sum(expert[:, None] == jnp.arange(len(up)), axis=0), expert[:, None] >= 0

        def multiply(x: Array, weight: Array) -> Array:
            # Rows past the last group are left unwritten on TPU, in the result and in the gradient.
            product = jax.lax.ragged_dot(jnp.where(ours, x, 0), weight, sizes.reshape(len(weight), -1).sum(1))
            return jnp.where(ours, product, 0)

        return multiply(activation(multiply(x, gate)) * multiply(x, up), down)

    return in_expert_order(of_sorted, x, expert, *weights)


def apply_experts(
    x: Hidden,
    expert: Int[Array, "batch length"],
    gate: Float[Array, "#expert embed mlp"],
    up: Float[Array, "expert embed mlp"],
    down: Float[Array, "expert mlp embed"],
    mesh: Mesh,
    mlp: GroupedMLP = ragged_mlp,
) -> Hidden:
    """Each token's output from the expert with its index. A negative index gives zeros."""
    padding, shared = ((0, -len(up) % mesh.shape["expert"]), (0, 0), (0, 0)), len(gate) < len(up)
    gate, up, down = gate if shared else jnp.pad(gate, padding), jnp.pad(up, padding), jnp.pad(down, padding)
    tensor = partition(mesh, gate.shape[-1:], ("mlp",))[0]

    def on_device(x: Array, expert: Array, gate: Array, up: Array, down: Array) -> Array:
        x, expert = jax.lax.all_gather((x, expert), "expert", tiled=True)
        local = expert.ravel() - jax.lax.axis_index("expert") * len(up)
        local = jnp.where((local >= 0) & (local < len(up)), local, -1)
        y = mlp(x.reshape(-1, x.shape[-1]), local, gate, up, down).reshape(x.shape)
        y = jax.lax.psum_scatter(y, "expert", tiled=True)
        return jax.lax.psum(y, tensor) if tensor else y

    rows, inward, outward = P(RULES["batch"]), P("expert", None, tensor), P("expert", tensor, None)
    specs = rows, rows, P(None, None, tensor) if shared else inward, inward, outward
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return sharded(x, expert, gate, up, down)


def apply_to_chosen(
    x: Hidden,
    chosen: Bool[Array, "batch length"],
    gate: Float[Array, "1 embed mlp"],
    up: Float[Array, "1 embed mlp"],
    down: Float[Array, "1 mlp embed"],
    mesh: Mesh,
    mlp: GroupedMLP = ragged_mlp,
) -> Hidden:
    """The same for one expert that is sharded like any MLP, so that tokens stay on their devices."""
    _, spread, tensor = partition(mesh, gate.shape, (None, "embed", "mlp"))

    def on_device(x: Array, chosen: Array, *weights: Array) -> Array:
        if spread:  # Left to the compiler, every layer would gather the weights of all the layers.
            weights = tuple(
                jax.lax.all_gather(w, spread, axis=i, tiled=True) for w, i in zip(weights, (1, 1, 2), strict=True)
            )
        y = mlp(x.reshape(-1, x.shape[-1]), chosen.ravel() - 1, *weights).reshape(x.shape)
        return jax.lax.psum(y, tensor) if tensor else y

    rows, inward, outward = partition(mesh, x.shape[:1], ("batch",)), P(None, spread, tensor), P(None, tensor, spread)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(rows, rows, inward, inward, outward), out_specs=rows, check_vma=False
    )(x, chosen, gate, up, down)
