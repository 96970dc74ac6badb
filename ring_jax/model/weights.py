"""Builds a decoder from safetensors. Each host reads only the slices that its devices hold."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from ring_jax.console import doing
from ring_jax.errors import RingError, require
from ring_jax.model import costs, even_heads
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.decoder import Decoder
from ring_jax.model.families import text_name
from ring_jax.parallel.sharding import Axes, sharding
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import LEARNED

COPIES = {"search_gate": "gate", "memory_up": "up", "memory_down": "down"}

Fill = Callable[[str, range | None, jax.ShapeDtypeStruct], Any]


def build(arch: Architecture, experts: Experts, execution: Execution, fill: Fill) -> Decoder:
    """A decoder whose parameters are `fill(name, layers, shape with dtype and sharding)`."""

    def init(layers: range | None, name: str, shape: tuple[int, ...], axes: Axes) -> nnx.Param:
        if layers is not None:
            shape, axes = (len(layers), *shape), (None, *axes)
        dtype = jnp.float32 if name in LEARNED else execution.dtype
        like = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(execution.mesh, shape, axes))
        return nnx.Param(fill(name, layers, like))

    return Decoder(arch, experts, execution, lambda layers: functools.partial(init, layers))


def abstract_decoder(arch: Architecture, experts: Experts, execution: Execution) -> Decoder:
    """Shapes and shardings alone, which is all that compiling needs."""
    return build(arch, experts, execution, lambda name, layers, like: like)


def random_decoder(arch: Architecture, experts: Experts, execution: Execution) -> Decoder:
    """For timing. Its norms scale by one, as in an untrained model, and no two of its other parameters are alike."""
    seeds = itertools.count()

    def fill(name: str, layers: range | None, like: jax.ShapeDtypeStruct) -> jax.Array:
        if name.endswith(("norm", "scale")):
            scale = np.full(like.shape, not arch.norms_add_one, like.dtype)
            return jax.make_array_from_callback(like.shape, like.sharding, scale.__getitem__)
        return _drawing(like)(next(seeds))

    return build(arch, experts, execution, fill)


@functools.cache  # One program for each shape.
def _drawing(like: jax.ShapeDtypeStruct) -> Callable[[int], jax.Array]:
    def draw(seed: int) -> jax.Array:
        return (0.02 * jax.random.normal(jax.random.key(seed), like.shape)).astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)


def load_decoder(base: Base, experts: Experts, execution: Execution, *, untrained: bool = True) -> Decoder:
    """A RING model that equals the base model. Without `untrained`, its experts are left as shapes, to be restored."""
    try:
        files = [safetensors.safe_open(path, framework="numpy") for path in base.weight_files]
    except (OSError, safetensors.SafetensorError) as error:
        raise RingError(f"The weights of {base.name} cannot be read ({error}). Fetch them again.") from None
    tensors = {text_name(name): file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
    family, arch = base.family, base.architecture
    keys = arch.kv_heads * arch.head_dim
    outputs = {"query": arch.heads * arch.head_dim, "key": keys, "value": keys, "gate": arch.mlp, "up": arch.mlp}

    def read(parameter: str, layer: int | None, shape: Sequence[int], index: Sequence[slice]) -> np.ndarray:
        if layer is None or not arch.stored_heads or parameter not in even_heads.PARAMETERS:
            return stored(parameter, layer, shape, index)
        whole = even_heads.evened(arch, parameter, layer, lambda name, own: stored(name, layer, own, [slice(None)]))
        return whole[tuple(index)]

    def stored(parameter: str, layer: int | None, shape: Sequence[int], index: Sequence[slice]) -> np.ndarray:
        name, parts = family.tensors[parameter].format(layer), family.sharing(parameter)
        if len(parts) > 1:
            before, rows = sum(outputs[part] for part in parts[: parts.index(parameter)]), range(shape[0])[index[0]]
            shape = sum(outputs[part] for part in parts), *shape[1:]
            index = slice(before + rows.start, before + rows.stop), *index[1:]
        require(name in tensors, f"The checkpoint of {base.name} has no tensor {name}, which its config calls for.")
        require(
            list(shape) == tensors[name].get_shape(),
            f"{name} in {base.name} has shape {tensors[name].get_shape()}, but its config calls for {list(shape)}.",
        )
        return tensors[name][tuple(index)]

    def fill(name: str, layers: range | None, like: jax.ShapeDtypeStruct) -> Any:
        if name in LEARNED and not untrained:
            return like

        def shard(index: Any) -> np.ndarray:
            out = np.zeros(like.sharding.shard_shape(like.shape), like.dtype)
            if layers is None:
                out[...] = read(name, None, like.shape, index)
            elif name != "router":
                stacked = 2 if name in COPIES else 1  # A copy is broadcast over the experts.
                for row, layer in enumerate(layers):
                    out[row] = read(COPIES.get(name, name), layer, like.shape[stacked:][::-1], index[stacked:][::-1]).T
            return out

        array = jax.make_array_from_callback(like.shape, like.sharding, shard)
        work.done += 0 if name in LEARNED else like.size / 1e6
        return array

    with doing("loading the base model", costs.base_parameters(arch) / 1e6, "million weights") as work:
        return build(arch, experts, execution, fill)


def named(*names: str) -> nnx.filterlib.Filter:
    """Selects parameters by their names in `LEARNED`."""
    return nnx.Any(*map(nnx.PathContains, names))
