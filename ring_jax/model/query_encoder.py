"""Makes a query of a conversation: the base model's lowest layers, behind search gates, and a small head."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ring_jax.model.adapter import Adapter
from ring_jax.model.attention import BothWays
from ring_jax.model.block import Block
from ring_jax.model.config import Architecture
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.sharding import everywhere, shaped

TAGS = 10
KEY_SCALE = 256
"""Keys and the tokens' vectors have length 1, and are held as int8 multiples of one over this."""
_RANK, _HIDDEN, _FEWEST_LAYERS = 32, 512, 4
_SCALE_OF_A_CORRECTION = 0.05


def query_layers(arch: Architecture) -> int:
    return min(arch.layers, max(_FEWEST_LAYERS, arch.layers // 7))


def quantised(vectors: Float[np.ndarray, "*rows width"]) -> Int[np.ndarray, "*rows width"]:
    return np.round(vectors * KEY_SCALE).clip(-127, 127).astype(np.int8)


def _readout_shapes(arch: Architecture, width: int) -> dict[str, tuple[int, int]]:
    return {
        "tags": (TAGS, arch.embed),
        "hidden": (2 * arch.embed + width, _HIDDEN),
        "output": (_HIDDEN + arch.embed, width + 3),
    }


class QueryTokens(struct.PyTreeNode):
    """Rows of whole queries, each behind a first token for attention to rest on."""

    tokens: Int[Array, "*microbatch row length"]
    tags: Int[Array, "*microbatch row length"]
    """Which turn a token is from, and whether its word stands in another too."""
    positions: Int[Array, "*microbatch row length"]
    owners: Int[Array, "*microbatch row length"]
    """The number of its query in the batch, from 1. Padding has 0."""


class QueryEncoder(nnx.Module):
    """Each token corrects the embedder's vector for that token alone, and says how much it counts for."""

    def __init__(self, gates: Adapter, readout: Mapping[str, Any], token_vectors: Any) -> None:
        self.gates, self.token_vectors = gates, nnx.Variable(token_vectors)
        self.readout = nnx.Dict({name: nnx.Param(x) for name, x in readout.items()})

    @classmethod
    def of(cls, gates: Adapter, readout: Mapping[str, np.ndarray], token_vectors: np.ndarray, mesh: Mesh) -> Self:
        return cls(
            gates, *everywhere(({name: x.astype(np.float32) for name, x in readout.items()}, token_vectors), mesh)
        )

    @classmethod
    def started(cls, arch: Architecture, token_vectors: np.ndarray, seed: int, mesh: Mesh) -> Self:
        """Its query is then the mean of the tokens' vectors."""
        readout = {name: np.zeros(shape) for name, shape in _readout_shapes(arch, token_vectors.shape[1]).items()}
        shape = readout["hidden"].shape
        readout["hidden"] = np.random.default_rng(seed).normal(0, (3 * shape[0]) ** -0.5, shape)
        return cls.of(cls.empty_gates(arch, mesh).started(seed, mesh), readout, token_vectors, mesh)

    @classmethod
    def abstract(cls, arch: Architecture, width: int, mesh: Mesh) -> Self:
        readout = {name: shaped(shape, np.float32, mesh) for name, shape in _readout_shapes(arch, width).items()}
        return cls(cls.empty_gates(arch, mesh), readout, shaped((arch.vocab, width), np.int8, mesh))

    @staticmethod
    def empty_gates(arch: Architecture, mesh: Mesh) -> Adapter:
        return Adapter(arch, _RANK, mesh, query_layers(arch))

    def blocks(self, model: Decoder) -> Block:
        """The layers that it runs."""
        layers = query_layers(model.arch)
        self.gates.attach(blocks := model.lowest(layers), range(layers))
        return blocks

    @jax.named_scope("query")
    def __call__(
        self, model: Decoder, blocks: Block, given: QueryTokens, count: int
    ) -> tuple[Float[Array, "query width"], Float[Array, "row length"]]:
        """Each query's vector, and for each token the log-odds that the right unit has its word."""
        head, embedded = {name: param[...] for name, param in self.readout.items()}, model.embedded(given.tokens)
        size = jnp.sqrt(jnp.mean(embedded.astype(jnp.float32) ** 2, axis=-1, keepdims=True))
        embedded += (4 * size * head["tags"][given.tags]).astype(embedded.dtype)
        states = model.through(blocks, embedded, given.positions, BothWays.of(given.owners, given.positions))
        states, embedded = (jax.nn.standardize(x.astype(jnp.float32), mean=0) for x in (states, embedded))

        alone = self.token_vectors[...][given.tokens].astype(jnp.float32) / KEY_SCALE
        inputs = jnp.concatenate([states, embedded, alone * alone.shape[-1] ** 0.5], axis=-1)
        outputs = jnp.concatenate([jax.nn.gelu(inputs @ head["hidden"]), states], axis=-1) @ head["output"]
        weight, kept, in_unit = jnp.unstack(outputs[..., :3], axis=-1)
        vectors = _SCALE_OF_A_CORRECTION * outputs[..., 3:] + 2 * jax.nn.sigmoid(kept)[..., None] * alone
        shares = jax.nn.one_hot(given.owners - 1, count) * (jax.nn.softplus(weight) * (given.positions > 0))[..., None]
        pooled = jnp.einsum("rlq,rlw->qw", shares, vectors)
        return pooled * jax.lax.rsqrt(jnp.sum(pooled**2, axis=-1, keepdims=True) + 1e-9), in_unit
