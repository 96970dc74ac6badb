"""Which tiles of the score matrix to visit, and in what order.

A tile is a block of queries against a block of keys from the same row. On a TPU the rows are laid end to end, and the
grid runs over one list of tiles (`Schedule`), so a tile that is not listed costs no compute, no DMA and no grid step.
On a GPU each block has a program of its own, which loops over that block's list (`Visits`).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_kernels.mask import PADDING, MaskRule, Tokens


class Schedule(NamedTuple):
    """Step `i` of the grid adds the contribution of block `inner[i]` to the result for block `outer[i]`.

    Steps that share an outer block are consecutive, so its accumulator stays in VMEM. Inside a kernel or an index map
    the fields are refs to SMEM.
    """

    outer: Int[Array, " step"]
    inner: Int[Array, " step"]

    def opens(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether this is the first step for its outer block."""
        return (step == 0) | (self.outer[jnp.maximum(step - 1, 0)] != self.outer[step])

    def closes(self, step: Int[Array, ""], steps: Int[Array, ""] | int) -> Bool[Array, ""]:
        """Whether this is the last step for its outer block."""
        return (step == steps - 1) | (self.outer[jnp.minimum(step + 1, steps - 1)] != self.outer[step])


def needed_tiles(tokens: Tokens, rule: MaskRule, block_size: int) -> Bool[Array, "batch query_block key_block"]:
    """Marks every tile in which some query may see some key, for tokens of shape [batch, length].

    Each query asks the mask rule about the most visible target key, and the most visible context key, that a block
    could hold: one at the block's first position, and in the query's own segment if that lies within the range of the
    block's ids. This can only overestimate. Off the diagonal it is exact when a row's segments are numbered in order.
    """
    blocks = jax.tree.map(lambda x: x.reshape(x.shape[0], -1, block_size), tokens)
    # Axes from here on: [batch, query block, key block, token].
    query = jax.tree.map(lambda x: x[:, :, None, :], blocks)
    keys = jax.tree.map(lambda x: x[:, None, :, :], blocks)
    limits = jnp.iinfo(tokens.segment.dtype)

    def may_see(is_context: bool) -> Bool[Array, "batch query_block key_block"]:
        present = (keys.segment != PADDING) & (keys.is_context == is_context)
        lowest = keys.segment.min(-1, keepdims=True, where=present, initial=limits.max)
        highest = keys.segment.max(-1, keepdims=True, where=present, initial=limits.min)
        best_key = Tokens(keys.position[..., :1], jnp.clip(query.segment, lowest, highest), jnp.asarray(is_context))
        return rule.visible(query, best_key).any(-1) & present.any(-1)

    # Only a visit writes a block's output, so even a block of padding keeps its diagonal tile.
    return may_see(False) | may_see(True) | jnp.eye(blocks.segment.shape[1], dtype=bool)


def list_tiles(needed: Bool[Array, "batch outer inner"]) -> tuple[Schedule, Int[Array, ""]]:
    """The schedule that visits the marked tiles, and its number of steps. Entries past that number are never read."""
    _, outers, inners = needed.shape
    row, outer, inner = (index.astype(jnp.int32) for index in jnp.nonzero(needed, size=needed.size))
    return Schedule(row * outers + outer, row * inners + inner), needed.sum(dtype=jnp.int32)


class Visits(NamedTuple):
    """For each outer block, the inner blocks that it needs, in order. Entries past `total` are never read."""

    blocks: Int[Array, "*outer inner"]
    total: Int[Array, "*outer"]


def list_visits(needed: Bool[Array, "*outer inner"]) -> Visits:
    # The n-th marked block is as far in as there are blocks with at most n marks so far. A sort would compile slowly.
    so_far, places = jnp.cumsum(needed, axis=-1, dtype=jnp.int32), jnp.arange(needed.shape[-1])
    blocks = jnp.sum(so_far[..., None, :] <= places[:, None], axis=-1, dtype=jnp.int32)
    return Visits(jnp.minimum(blocks, len(places) - 1), so_far[..., -1])
