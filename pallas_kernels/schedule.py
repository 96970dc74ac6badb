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

    A block's keys are sorted into a few kinds. Each query asks the mask rule about the most visible key that a kind
    could hold: one at its first position, and as near to the query's segment and text position as its ranges allow.
    This can only overestimate. Off the diagonal it is exact when a row's segments are numbered in order.
    """
    blocks = jax.tree.map(lambda x: x.reshape(x.shape[0], -1, block_size), tokens)
    # Axes from here on: [kind, batch, query block, key block, token].
    query = jax.tree.map(lambda x: x[:, :, None, :], blocks)
    keys = jax.tree.map(lambda x: x[:, None, :, :], blocks)
    kinds = _kinds(keys, rule)
    best_key = Tokens(
        _range(keys.position, kinds)[0],
        jnp.clip(query.segment, *_range(keys.segment, kinds)),
        (keys.is_context & kinds).any(-1, keepdims=True),
        None if tokens.window is None else jnp.clip(query.text_position, *_range(keys.text_position, kinds)),
    )
    may_see = (rule.visible(query, best_key).any(-1) & kinds.any(-1)).any(0)
    # Only a visit writes a block's output, so even a block of padding keeps its diagonal tile.
    return may_see | jnp.eye(blocks.segment.shape[1], dtype=bool)


def _kinds(keys: Tokens, rule: MaskRule) -> Bool[Array, "kind ..."]:
    """Targets and context. Under a window, each text that goes on outside the block also needs a range of its own."""
    real = keys.segment != PADDING
    texts = [real]
    if keys.window is not None:
        own = real & (keys.position >= rule.shared_prefix)
        first, last = (own & (keys.segment == end) for end in _range(keys.segment, own))
        texts = [real & ~own, first, last, own & ~first & ~last]
    return jnp.stack([text & side for text in texts for side in (keys.is_context, ~keys.is_context)])


def _range(values: Array, among: Array) -> tuple[Array, Array]:
    limits = jnp.iinfo(values.dtype)
    lowest, highest = jnp.where(among, values, limits.max), jnp.where(among, values, limits.min)
    return lowest.min(-1, keepdims=True), highest.max(-1, keepdims=True)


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
