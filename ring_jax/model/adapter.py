"""A low-rank change to the base model's layers. The answer adapter is one, and the search gates are another."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from ring_jax.model.block import Block
from ring_jax.model.config import Architecture
from ring_jax.model.layers import LowRank
from ring_jax.parallel.sharding import everywhere, sharding

_SCALE = 2.0
_CHANGED = {"query": "attention", "output": "attention", "gate": "mlp", "down": "mlp"}


class Adapter(nnx.Module):
    """It starts as shapes, and is small enough for every device to hold whole."""

    def __init__(self, arch: Architecture, rank: int, mesh: Mesh, layers: int | None = None) -> None:
        """With `layers`, it is for that many of the lowest."""
        layers = layers or arch.layers

        def param(*shape: int) -> nnx.Param:
            return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, (None,) * 3)))

        embed, queries = arch.embed, arch.heads * arch.head_dim
        sizes = (embed, queries), (queries, embed), (embed, arch.mlp), (arch.mlp, embed)
        factors: dict[str, nnx.Param] = {}
        for name, (inputs, outputs) in zip(_CHANGED, sizes, strict=True):
            factors |= {f"{name}_a": param(layers, inputs, rank), f"{name}_b": param(layers, rank, outputs)}
        self.factors = nnx.Dict(factors)

    def by_name(self) -> dict[str, nnx.Param]:
        return dict(self.factors.items())

    def holding(self, arrays: dict[str, np.ndarray], mesh: Mesh) -> Self:
        for name, param in self.factors.items():
            param.set_raw_value(everywhere(arrays[name].astype(np.float32), mesh))
        return self

    def started(self, seed: int, mesh: Mesh) -> Self:
        """So that it changes nothing: each `b` is zero."""
        rng = np.random.default_rng(seed)
        shapes = {name: param.get_value().shape for name, param in sorted(self.factors.items())}
        drawn = {name: rng.normal(0, (3 * shape[1]) ** -0.5, shape) for name, shape in shapes.items()}
        return self.holding({name: x if name.endswith("_a") else 0 * x for name, x in drawn.items()}, mesh)

    def attach(self, blocks: Block, layers: range) -> None:
        """To these stacked layers, in place. Of the experts, only the Basic Expert is changed."""
        for name, part in _CHANGED.items():
            a, b = (self.factors[f"{name}_{side}"][layers.start : layers.stop] for side in "ab")
            module = getattr(blocks, part)
            setattr(module, name, LowRank(getattr(module, name), a, b, _SCALE))
