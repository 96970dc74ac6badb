"""One pass of the base model over passages that questions follow, with a record of where it looked."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ring_jax.decode.prefill import chunked
from ring_jax.model.decoder import Decoder
from ring_jax.platform.hosts import to_numpy
from ring_jax.platform.sharding import put_rows, round_up

_ROW, _STRIDE, _ROWS_AT_ONCE, _STEADY_ROWS = 384, 64, 8, 4
_FEW_BRANCHES, _MOST_BRANCHES = 5, 32
_FLOOR = 1e-4


@dataclasses.dataclass(frozen=True)
class Tree:
    """A passage is run once, for all its questions. Each of those is a branch, which sees the passage and itself."""

    trunk: Sequence[int]
    branches: Sequence[Sequence[int]]

    def __len__(self) -> int:
        return len(self.trunk) + sum(map(len, self.branches))


@dataclasses.dataclass(frozen=True)
class Seen:
    """Of one branch."""

    looks: Float[np.ndarray, "trunk look"]
    """Each head's log-attention, less its mean over the trunk: from the whole branch, and from its last token."""
    states: Float[np.ndarray, "trunk embed"]
    query: Float[np.ndarray, " embed"]
    """The trunk's states below the experts, and the last token's, each with a mean square of 1."""
    next_up: Float[np.ndarray, " trunk"]
    """The log-probability of each of the trunk's tokens, after the branch."""
    log_probs: Float[np.ndarray, " following"]
    """Of the branch's tokens after its first."""


@jax.jit
def _pass(model: Decoder, table: Array, pools: Array) -> tuple[Array, Array, Array]:
    tokens, positions, trees, branches = jnp.unstack(table, axis=1)
    own = (branches[:, None] == 0) | (branches[:, None] == branches[..., None])
    below, final, seen = model.attending(tokens, positions, jnp.tril(own & (trees[:, None] == trees[..., None])), pools)
    below = below.astype(jnp.float32)
    below *= jax.lax.rsqrt(jnp.mean(below**2, axis=-1, keepdims=True) + 1e-6)
    return (
        below.astype(jnp.float16),
        final,
        jnp.log(seen + _FLOOR).astype(jnp.float16).transpose(1, 3, 4, 0, 2).reshape(*pools.shape, -1),
    )


@jax.jit
def _log_probs(model: Decoder, final: Array, table: Array, places: Array) -> Float[Array, "batch place length"]:
    """Of each of the row's own tokens, after each of a few places. The head runs on nothing else."""
    logits = model.logits(jnp.take_along_axis(final, places[..., None], axis=1))
    return jnp.take_along_axis(logits, table[:, :1], axis=-1) - jax.nn.logsumexp(logits, axis=-1, keepdims=True)


def watch(model: Decoder, *groups: Sequence[Tree]) -> Iterator[Seen]:
    """For each branch, in order. The trees of a group share rows, so little is spent on padding."""
    mesh, roomy, model = model.execution.mesh, model.backend.pads_cheaply, model.for_decoding()
    steady, stride = model.execution.steady, _stride(model)
    at_once = 1 if not roomy else _STEADY_ROWS if steady else _ROWS_AT_ONCE
    packed = [row for trees in groups for row in _packed(trees, _FEW_BRANCHES if steady else _MOST_BRANCHES)]
    for rows in chunked(packed, at_once):
        # Every host gathers all that is seen, so the batch does not grow with the mesh.
        batch = at_once if steady or len(rows) > 1 else 1
        most = max(sum(len(tree.branches) for tree in row) for row in rows)
        length = round_up(max(2 * _STRIDE, *(sum(map(len, row)) for row in rows)), stride)
        table = np.zeros((batch, 4, length), np.int32)
        pools = np.zeros((batch, _FEW_BRANCHES if most <= _FEW_BRANCHES else _MOST_BRANCHES, 2, length), np.float32)
        spans = [_lay_out(*one) for one in zip(rows, table, pools, strict=False)]
        in_branch = table[:, 3] > 0
        parts = -(-int(in_branch.sum(1).max()) // _STRIDE)
        places = np.split(
            np.argsort(~in_branch, axis=1, kind="stable")[:, : parts * _STRIDE].astype(np.int32), parts, 1
        )

        placed = put_rows(table, mesh)
        states, final, looks = _pass(model, placed, put_rows(pools.reshape(batch, -1, length), mesh))
        log_probs = np.hstack([to_numpy(_log_probs(model, final, placed, put_rows(some, mesh))) for some in places])
        states, looks = to_numpy(states), to_numpy(looks)
        for row, own in enumerate(spans):
            after = iter(log_probs[row])
            for number, (trunk, branch) in enumerate(own):
                look = np.concatenate(looks[row, 2 * number : 2 * number + 2, trunk], axis=-1, dtype=np.float32)
                following = np.array([next(after)[place + 1] for place in range(branch.start, branch.stop - 1)])
                centred, last = (look - look.mean(0)).astype(np.float16), states[row, branch.stop - 1]
                yield Seen(centred, states[row, trunk], last, next(after)[trunk].copy(), following)


def row_lengths(model: Decoder, longest_tree: int) -> range:
    """All that `watch` can give a row."""
    return range(max(2 * _STRIDE, _stride(model)), round_up(longest_tree, _ROW) + 1, _stride(model))


def _stride(model: Decoder) -> int:
    return _ROW if model.backend.pads_cheaply else _STRIDE


def _packed(trees: Sequence[Tree], most_branches: int) -> list[list[Tree]]:
    """A tree that does not fit a row goes on in the next, with its trunk again."""
    rows: list[list[Tree]] = []
    room = branches = 0
    for tree in trees:
        for number, branch in enumerate(tree.branches):
            needed = len(branch) + len(tree.trunk) * (not number)
            fresh = needed > room or branches == most_branches or (not number and room < len(tree) <= _ROW)
            if fresh:
                rows.append([])
                room, branches = round_up(len(tree.trunk) + len(branch), _ROW), 0
            if fresh or not number:
                rows[-1].append(Tree(tree.trunk, []))
                room -= len(tree.trunk)
            rows[-1][-1] = Tree(tree.trunk, [*rows[-1][-1].branches, branch])
            room, branches = room - len(branch), branches + 1
    return rows


def _lay_out(trees: Sequence[Tree], table: np.ndarray, pools: np.ndarray) -> list[tuple[slice, slice]]:
    """Fills in a row's tokens, positions, trees and branches, and its pools. Returns each branch's trunk and place."""
    spans, end = list[tuple[slice, slice]](), 0

    def put(tokens: Sequence[int], position: int, tree: int, branch: int) -> slice:
        nonlocal end
        place, end = slice(end, end + len(tokens)), end + len(tokens)
        table[:, place] = np.broadcast_arrays(tokens, position + np.arange(len(tokens)), tree, branch)
        return place

    for number, tree in enumerate(trees, 1):
        trunk = put(tree.trunk, 0, number, 0)
        for branch in tree.branches:
            place = put(branch, len(tree.trunk), number, len(spans) + 1)
            pools[len(spans), 0, place], pools[len(spans), 1, end - 1] = 1 / len(branch), 1
            spans.append((trunk, place))
    return spans
