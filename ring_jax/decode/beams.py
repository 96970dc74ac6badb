"""Beam search for the openings of units: a title and the first few tokens of content.

Two readings of the same weights score each token. Behind the search gate, and given the question, the model says
which opening is *wanted*. Reciting, with no question, it says which openings *exist*, because CPT made every real one
about equally likely. Their product keeps the beams on real units, with no index.

A question's beams share one cache row, and each sees only its ancestors, so reordering beams moves masks, not keys.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from ring_jax.decode.prefill import Prompts, prefill
from ring_jax.hosts import to_numpy
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.sharding import put_rows


@dataclasses.dataclass(frozen=True)
class Opening:
    tokens: tuple[int, ...] = ()
    expert: int = 1
    search_log_prob: float = 0.0
    memory_log_prob: float = 0.0


class _Tree(struct.PyTreeNode):
    cache: Cache
    visible: Bool[Array, "batch beam slots"]


class _Choices(struct.PyTreeNode):
    """The best next tokens of each beam."""

    tokens: Int[Array, "batch beam choice"]
    search: Float[Array, "batch beam choice"]
    memory: Float[Array, "batch beam choice"]
    expert: Int[Array, "batch beam"]


def _choices(search_logits: Array, memory_logits: Array, expert: Array, width: int) -> _Choices:
    search, memory = jax.nn.log_softmax(search_logits), jax.nn.log_softmax(memory_logits)
    _, tokens = jax.lax.top_k(search + memory, min(width, search.shape[-1]))
    return _Choices(tokens, jnp.take_along_axis(search, tokens, -1), jnp.take_along_axis(memory, tokens, -1), expert)


def _voted_expert(router_log_probs: Float[Array, "*batch choices"]) -> Int[Array, "*batch"]:
    return 1 + router_log_probs[..., 1:].argmax(-1)


@functools.partial(jax.jit, static_argnames=("width", "steps"))
def _start(
    model: Decoder, asked: Prompts, bare: Prompts, opening: Array, width: int, steps: int
) -> tuple[tuple[_Tree, _Tree], _Choices]:
    search = prefill(model, asked, width * steps, Routing.LEARNED, None)
    expert = _voted_expert(search.router)[:, None]
    route = jnp.where(bare.valid.cumsum(1) <= opening, NO_ROUTE, expert)  # As in CPT, the opening has no route.
    memory = prefill(model, bare, width * steps, Routing.RECITE, route)
    first, second = (_Tree(one.cache, jnp.repeat(one.visible[:, None], width, axis=1)) for one in (search, memory))
    return (first, second), _choices(search.logits[:, None], memory.logits[:, None], expert, width)


@functools.partial(jax.jit, donate_argnames="trees")
def _grow(
    model: Decoder, trees: tuple[_Tree, _Tree], parents: Int[Array, "batch beam"], tokens: Int[Array, "batch beam"]
) -> tuple[tuple[_Tree, _Tree], _Choices]:
    width = tokens.shape[1]

    def grow(tree: _Tree, routing: Routing, route: Array | None) -> tuple[_Tree, Array, Array]:
        ancestors = jnp.take_along_axis(tree.visible, parents[..., None], axis=1)
        visible = ancestors | (jnp.arange(ancestors.shape[-1]) == tree.cache.slot + jnp.arange(width)[:, None])
        hidden, routed, cache = model(tokens, ancestors.sum(-1), tree.cache.replace(mask=visible), routing, route)
        cache = cache.replace(slot=cache.slot + width, mask=None)
        return _Tree(cache, visible), model.logits(hidden), _voted_expert(routed.log_probs.mean(0))

    search, search_logits, expert = grow(trees[0], Routing.LEARNED, None)
    memory, memory_logits, _ = grow(trees[1], Routing.RECITE, expert)
    return (search, memory), _choices(search_logits, memory_logits, expert, width)


def find_openings(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    template_opening: Sequence[int],
    block_start: Sequence[int],
    *,
    width: int,
    steps: int,
    is_complete: Callable[[tuple[int, ...]], bool],
) -> list[list[Opening]]:
    """The best `width` openings for each prompt, best first. Every prompt ends with `block_start`."""
    model, mesh = model.for_decoding(), model.execution.mesh
    asked, bare = Prompts.pad(prompts, mesh), Prompts.pad([[*template_opening, *block_start]] * len(prompts), mesh)
    trees, choices = _start(model, asked, bare, np.int32(len(template_opening)), width, steps)
    live = [[Opening()] for _ in prompts]
    found: list[list[Opening]] = [[] for _ in prompts]
    for _ in range(steps):
        table = jax.tree.map(to_numpy, choices)
        parents, tokens = np.zeros((2, len(asked.tokens), width), np.int32)
        for row, beams in enumerate(live):
            children = sorted(
                (
                    (_extended(beam, table, (row, parent, choice)), parent)
                    for parent, beam in enumerate(beams)
                    for choice in range(table.tokens.shape[-1])
                ),
                key=lambda child: _cost(child[0]),
            )
            # A cost only grows, so a child that is behind `width` complete openings cannot catch up.
            bound = _cost(found[row][-1]) if len(found[row]) == width else np.inf
            live[row] = []
            for child, parent in children[:width]:
                if is_complete(child.tokens):
                    found[row].append(child)
                elif _cost(child) < bound:
                    parents[row, len(live[row])], tokens[row, len(live[row])] = parent, child.tokens[-1]
                    live[row].append(child)
            found[row] = sorted(found[row], key=_cost)[:width]
        if not any(live):
            break
        trees, choices = _grow(model, trees, put_rows(parents, mesh), put_rows(tokens, mesh))
    return [sorted(complete + rest, key=_cost)[:width] for complete, rest in zip(found, live, strict=True)]


def _extended(beam: Opening, table: _Choices, at: tuple[int, int, int]) -> Opening:
    return Opening(
        (*beam.tokens, int(table.tokens[at])),
        int(table.expert[at[:2]]),
        beam.search_log_prob + float(table.search[at]),
        beam.memory_log_prob + float(table.memory[at]),
    )


def _cost(opening: Opening) -> float:
    return -opening.search_log_prob - opening.memory_log_prob
