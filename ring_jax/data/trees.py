"""Batches for the answer adapter. A row follows one passage, and holds a tree: prompts, and responses to each."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ring_jax.model.attention import AfterPrefix, Prefix
from ring_jax.model.decoder import Decoder
from ring_jax.parallel.sharding import batch_shards, put_rows, round_up, shaped

PerToken = Int[Array, "*microbatch row length"]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A response."""

    tokens: Sequence[int]
    weights: Sequence[float]
    advantage: float = 0.0
    pick: int = 0
    """In RL, the number of its question's candidate among all those of the batch."""


@dataclasses.dataclass(frozen=True)
class Branch:
    prompt: Sequence[int]
    leaves: Sequence[Leaf]

    def __len__(self) -> int:
        return len(self.prompt) - 1 + sum(len(leaf.tokens) for leaf in self.leaves)


class Trees(struct.PyTreeNode):
    prefix: Prefix
    tokens: PerToken
    positions: PerToken
    """Counted from the end of the passage."""
    branches: PerToken
    leaves: PerToken
    """Both are numbered within a row, from 1. A prompt's tokens have no leaf, and padding has no branch."""
    targets: PerToken
    picks: PerToken
    """At a response's first token, its leaf's `pick` plus one."""
    weights: Float[Array, "*microbatch row length"]
    advantages: Float[Array, "*microbatch row length"]

    @classmethod
    def of(cls, prefix: Prefix, rows: Sequence[Sequence[Branch]], length: int, mesh: Mesh) -> Self:
        """Each response starts with its own copy of the prompt's last token, from which its first is predicted."""
        shape = len(prefix.lengths), length
        numbers, weights = np.zeros((6, *shape), np.int32), np.zeros((2, *shape), np.float32)
        for row, branches in enumerate(rows):
            at = leaves = 0
            for number, branch in enumerate(branches, 1):
                *shared, fork = branch.prompt
                numbers[:3, row, at : at + len(shared)] = np.broadcast_arrays(shared, np.arange(len(shared)), number)
                at += len(shared)
                for leaf in branch.leaves:
                    own, leaves, steps = slice(at, at + len(leaf.tokens)), leaves + 1, np.arange(len(leaf.tokens))
                    fields = [fork, *leaf.tokens[:-1]], len(shared) + steps, number, leaves, leaf.tokens
                    numbers[:, row, own] = np.broadcast_arrays(*fields, np.where(steps, 0, leaf.pick + 1))
                    weights[:, row, own] = np.broadcast_arrays(leaf.weights, leaf.advantage)
                    at = own.stop
        arrays: Any = [put_rows(array, mesh) for array in (*numbers, *weights)]
        return cls(prefix, *arrays)

    @classmethod
    def abstract(cls, model: Decoder, rows: int, length: int, slots: int) -> Self:
        """Shapes, as one microbatch."""
        arch, mesh = model.arch, model.execution.mesh
        rows = round_up(rows, batch_shards(mesh))

        def stack(*last: int) -> Any:
            shape = 1, arch.layers, rows, arch.kv_heads, *last
            return shaped(shape, model.backend.cache_dtype, mesh, None, None, "batch", "heads")

        prefix = Prefix(stack(arch.head_dim, slots), stack(slots, arch.head_dim), shaped((1, rows), np.int32, mesh))
        return cls(
            prefix, *(shaped((1, rows, length), x, mesh, None, "batch") for x in [np.int32] * 6 + [np.float32] * 2)
        )

    @property
    def view(self) -> AfterPrefix:
        same_branch = self.branches[:, None] == self.branches[..., None]
        on_its_path = (self.leaves[:, None] == 0) | (self.leaves[:, None] == self.leaves[..., None])
        return AfterPrefix(self.prefix, jnp.tril(same_branch & on_its_path))

    def normalised(self) -> Self:
        return self.replace(weights=self.weights / self.weights.sum().clip(1e-9))

    @property
    def size(self) -> Array:
        return jnp.sum(self.branches > 0)


@jax.jit
def as_one_microbatch(batch: Any) -> Any:
    return jax.tree.map(lambda x: x[None], batch)
