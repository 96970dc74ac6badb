"""Sends each token to the device that holds its Knowledge Expert, and back.

Tokens are gathered along the `expert` axis, every device multiplies those of its own experts with `ragged_dot`, and a
reduce-scatter returns the results. There is no capacity, so no token is dropped however uneven the routing.
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.layers import Hidden
from ring_jax.platform.sharding import RULES, partition, round_up


def apply_experts(
    x: Hidden,
    expert: Int[Array, "batch length"],
    gate: Float[Array, "expert embed mlp"],
    up: Float[Array, "expert embed mlp"],
    down: Float[Array, "expert mlp embed"],
    mesh: Mesh,
) -> Hidden:
    """Each token's output from the expert with its index. A negative index gives zeros."""
    padding = round_up(len(gate), mesh.shape["expert"]) - len(gate)
    gate, up, down = (jnp.pad(weight, ((0, padding), (0, 0), (0, 0))) for weight in (gate, up, down))
    tensor = partition(mesh, gate.shape[-1:], ("mlp",))[0]

    def on_device(x: Array, expert: Array, gate: Array, up: Array, down: Array) -> Array:
        x, expert = jax.lax.all_gather((x, expert), "expert", tiled=True)
        local = expert.ravel() - jax.lax.axis_index("expert") * len(gate)
        y = _grouped_mlp(x.reshape(-1, x.shape[-1]), local, gate, up, down).reshape(x.shape)
        y = jax.lax.psum_scatter(y, "expert", tiled=True)
        return jax.lax.psum(y, tensor) if tensor else y

    rows, inward, outward = P(RULES["batch"]), P("expert", None, tensor), P("expert", tensor, None)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(rows, rows, inward, inward, outward), out_specs=rows, check_vma=False
    )(x, expert, gate, up, down)


def apply_to_chosen(
    x: Hidden,
    chosen: Bool[Array, "batch length"],
    gate: Float[Array, "1 embed mlp"],
    up: Float[Array, "1 embed mlp"],
    down: Float[Array, "1 mlp embed"],
    mesh: Mesh,
) -> Hidden:
    """The same for one expert that is sharded like any MLP, so that tokens stay on their devices."""
    _, spread, tensor = partition(mesh, gate.shape, (None, "embed", "mlp"))

    def on_device(x: Array, chosen: Array, *weights: Array) -> Array:
        if spread:  # Left to the compiler, every layer would gather the weights of all the layers.
            weights = tuple(
                jax.lax.all_gather(w, spread, axis=i, tiled=True) for w, i in zip(weights, (1, 1, 2), strict=True)
            )
        y = _grouped_mlp(x.reshape(-1, x.shape[-1]), chosen.ravel() - 1, *weights).reshape(x.shape)
        return jax.lax.psum(y, tensor) if tensor else y

    rows, inward, outward = partition(mesh, x.shape[:1], ("batch",)), P(None, spread, tensor), P(None, tensor, spread)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(rows, rows, inward, inward, outward), out_specs=rows, check_vma=False
    )(x, chosen, gate, up, down)


def _grouped_mlp(
    x: Float[Array, "tokens embed"], expert: Int[Array, " tokens"], gate: Array, up: Array, down: Array
) -> Float[Array, "tokens embed"]:
    count = len(gate)
    expert = jnp.where((expert >= 0) & (expert < count), expert, count)  # Other devices' tokens sort last.
    order = jnp.argsort(expert)
    sizes = jnp.bincount(expert, length=count)
    ours = (expert[order] < count)[:, None]

    def multiply(x: Array, weight: Array) -> Array:
        # Rows past the last group are left unwritten on TPU, in the result and in the gradient.
        return jnp.where(ours, jax.lax.ragged_dot(jnp.where(ours, x, 0), weight, sizes), 0)

    x = x.at[order].get(unique_indices=True)
    y = multiply(jax.nn.silu(multiply(x, gate)) * multiply(x, up), down)
    return y.at[jnp.argsort(order)].get(unique_indices=True)
