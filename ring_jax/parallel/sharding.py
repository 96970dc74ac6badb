"""The mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ring_jax.errors import require

MESH_AXES = ("data", "fsdp", "expert", "tensor")

# Outside the Knowledge Experts the `expert` axis acts as more `fsdp`, so it never leaves a device idle.
RULES: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "expert": ("expert",),
    "unit": ("expert", "fsdp", "tensor"),
    "embed": ("fsdp", "expert"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

Axes = tuple[str | None, ...]
Device: TypeAlias = jax.Device | AbstractDevice
"""An abstract one is absent. Its mesh gives shapes and shardings, and programs can be lowered for it."""


def mesh_sizes(sizes: Mapping[str, int], devices: int) -> dict[str, int]:
    """For every axis. The devices that `sizes` leaves over go to `data`."""
    unknown = sorted(set(sizes) - set(MESH_AXES))
    require(not unknown, f"MESH has no axis {unknown}. Its axes are {', '.join(MESH_AXES)}.")
    require(all(size >= 1 for size in sizes.values()), f"Every size in MESH must be at least 1, not {dict(sizes)}.")
    sizes = {"data": devices // math.prod(sizes.values()), **sizes}
    require(
        math.prod(sizes.values()) == devices,
        f"MESH does not fit the {devices} device(s) here. The product of its sizes must divide that number.",
    )
    return {axis: sizes.get(axis, 1) for axis in MESH_AXES}


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Device] | None = None) -> Mesh:
    """A mesh over all the devices."""
    devices = devices or jax.devices()
    shape = [*mesh_sizes(sizes, len(devices)).values()]
    types = (AxisType.Auto,) * len(MESH_AXES)
    if isinstance(devices[0], AbstractDevice):
        return cast(Mesh, AbstractMesh(tuple(shape), MESH_AXES, types, abstract_device=devices[0]))
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), MESH_AXES, types)


def device_of(mesh: Mesh) -> AbstractDevice:
    """The platform and the kind of its devices."""
    return mesh.abstract_mesh.abstract_device


def partition(mesh: Mesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Applies `RULES`. A mesh axis goes to the first dimension that asks for it and that it divides."""
    free = {axis for axis in MESH_AXES if mesh.shape[axis] > 1}
    spec = []
    for size, logical in zip(shape, axes, strict=True):
        taken = []
        for axis in RULES[logical] if logical else ():
            if axis in free and size % mesh.shape[axis] == 0:
                free.remove(axis)
                size //= mesh.shape[axis]
                taken.append(axis)
        spec.append(tuple(taken) or None)
    return PartitionSpec(*spec)


def sharding(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
    return NamedSharding(mesh, partition(mesh, shape, axes))


def constrain(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes))


def after(earlier: jax.Array, x: jax.Array, mesh: Mesh) -> jax.Array:
    """`x`, which CPU hosts may not use until they have `earlier`.

    They can deadlock on a collective that does not depend on a loop of others, since each host runs the two in its own
    order. XLA on CPU drops an optimization_barrier, so the dependence has to be a real one.
    """
    if device_of(mesh).platform != "cpu" or not mesh.is_multi_process:
        return x
    return jnp.where(jnp.isnan(earlier).any(), 0, x)


def batch_shards(mesh: Mesh) -> int:
    """The number that a batch's rows must be a multiple of."""
    return math.prod(mesh.shape[axis] for axis in RULES["batch"])


def put_rows(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """Shards, by its first dimension, an array that every host holds."""
    target = sharding(mesh, array.shape, ("batch",) + (None,) * (array.ndim - 1))
    return jax.make_array_from_callback(array.shape, target, lambda index: array[index])


def replicated(tree: Any, mesh: Mesh) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def everywhere(tree: Any, mesh: Mesh) -> Any:
    """The same for NumPy arrays that every host holds, with nothing sent between hosts."""
    target = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, target, x.__getitem__), tree)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def shaped(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, mesh: Mesh, *axes: str | None) -> Any:
    """An array with no values. Its axes beyond these are not split."""
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=sharding(mesh, shape, (*axes, *[None] * (len(shape) - len(axes))))
    )
