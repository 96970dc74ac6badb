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

from ring_jax.errors import RingError, require
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture, Execution, Experts
from ring_jax.model.decoder import Decoder
from ring_jax.platform.sharding import Axes, sharding

# Parameter to checkpoint tensor. Matrices inside layers are stored transposed, as [out, in].
TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "query_bias": "model.layers.{}.self_attn.q_proj.bias",
    "key_bias": "model.layers.{}.self_attn.k_proj.bias",
    "value_bias": "model.layers.{}.self_attn.v_proj.bias",
    "output_bias": "model.layers.{}.self_attn.o_proj.bias",
    "query_norm": "model.layers.{}.self_attn.q_norm.weight",
    "key_norm": "model.layers.{}.self_attn.k_norm.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
}
COPIES = {"search_gate": "gate", "memory_up": "up", "memory_down": "down"}
LEARNED = ("router", *COPIES)
"""The parameters that a stage can train. They are kept in float32, whatever the precision of the arithmetic."""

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
    """For timing. Its norms are ones, as in an untrained model, and no two of its other parameters are alike."""
    seeds = itertools.count()

    def fill(name: str, layers: range | None, like: jax.ShapeDtypeStruct) -> jax.Array:
        if name.endswith("norm"):
            return jax.make_array_from_callback(like.shape, like.sharding, np.ones(like.shape, like.dtype).__getitem__)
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
    tensors = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118

    def read(name: str, shape: Sequence[int], index: Sequence[slice]) -> np.ndarray:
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
                out[...] = read(TENSORS[name], like.shape, index)
            elif name != "router":
                stacked = 2 if name in COPIES else 1  # A copy is broadcast over the experts.
                for row, layer in enumerate(layers):
                    tensor = TENSORS[COPIES.get(name, name)].format(layer)
                    out[row] = read(tensor, like.shape[stacked:][::-1], index[stacked:][::-1]).T
            return out

        return jax.make_array_from_callback(like.shape, like.sharding, shard)

    return build(base.architecture, experts, execution, fill)


def named(*names: str) -> nnx.filterlib.Filter:
    """Selects parameters by their names in `LEARNED`."""
    return nnx.Any(*map(nnx.PathContains, names))
