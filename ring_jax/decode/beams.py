"""Beam search for the openings of units: a title and the first few tokens of content.

Two readings of the same weights score each token. Behind the search gate, and given the question, the model says
which opening is *wanted*. Reciting, with no question, it says which openings *exist*, because CPT made every real one
about equally likely. Their product keeps the beams on real units, with no index.

A question's beams share one cache row, and each sees only its ancestors, so reordering beams moves masks, not keys.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from ring_jax.decode.prefill import Prompts, prefill
from ring_jax.decode.stops import Endings, States
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.parallel.hosts import to_numpy


@dataclasses.dataclass(frozen=True)
class Opening:
    tokens: tuple[int, ...]
    expert: int
    search_log_prob: float
    memory_log_prob: float


class _Tree(struct.PyTreeNode):
    cache: Cache
    visible: Bool[Array, "batch beam slots"]


class _Beams(struct.PyTreeNode):
    """An empty beam has a score of minus infinity."""

    tokens: Int[Array, "batch beam step"]
    """And then -1."""
    expert: Int[Array, "batch beam"]
    search: Float[Array, "batch beam"]
    memory: Float[Array, "batch beam"]
    matched: States

    @property
    def score(self) -> Float[Array, "batch beam"]:
        return self.search + self.memory

    def take(self, which: Int[Array, "batch beam"]) -> "_Beams":
        return jax.tree.map(lambda field: jax.vmap(lambda row, index: row[index])(field, which), self)

    def only(self, kept: Bool[Array, "batch beam"]) -> "_Beams":
        return self.replace(search=jnp.where(kept, self.search, -jnp.inf))

    def best_with(self, others: "_Beams") -> "_Beams":
        both = jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), self, others)
        return both.take(jax.lax.top_k(both.score, self.score.shape[1])[1])


class _Search(struct.PyTreeNode):
    trees: tuple[_Tree, _Tree]
    live: _Beams
    parents: Int[Array, "batch beam"]
    """The beam of the trees that each live one continues."""
    found: _Beams
    step: Int[Array, ""]


def _voted_expert(router_log_probs: Float[Array, "*batch choices"]) -> Int[Array, "*batch"]:
    return 1 + router_log_probs[..., 1:].argmax(-1)


def _branch(state: _Search, search_logits: Array, memory_logits: Array, expert: Array, endings: Endings) -> _Search:
    """Keeps the best children of the live beams, and sets aside those that are complete."""
    live, (batch, width) = state.live, state.parents.shape
    search, memory = jax.nn.log_softmax(search_logits), jax.nn.log_softmax(memory_logits)
    gains, choices = jax.lax.top_k(search + memory, min(width, search.shape[-1]))
    best = jax.lax.top_k((live.score[..., None] + gains).reshape(batch, -1), width)[1]

    def of_best(values: Shaped[Array, "batch #beam choice"]) -> Array:
        return jnp.take_along_axis(
            jnp.broadcast_to(values, (batch, width, gains.shape[-1])).reshape(batch, -1), best, 1
        )

    parents, token = best // gains.shape[-1], of_best(choices)
    old = live.replace(expert=jnp.broadcast_to(expert, parents.shape)).take(parents)
    children = old.replace(
        tokens=old.tokens.at[..., state.step].set(token),
        search=old.search + of_best(jnp.take_along_axis(search, choices, -1)),
        memory=old.memory + of_best(jnp.take_along_axis(memory, choices, -1)),
        matched=endings.step(old.matched, token),
    )
    complete = endings.reached(children.matched)
    # A score only falls, so a child that is behind `width` complete openings cannot catch up.
    live = children.only(~complete & (children.score > state.found.score[:, -1:]))
    found = state.found.best_with(children.only(complete))
    return state.replace(live=live, parents=parents, found=found, step=state.step + 1)


def _grow(model: Decoder, state: _Search, endings: Endings) -> _Search:
    tokens, width = state.live.tokens[..., state.step - 1], state.parents.shape[1]

    def grow(tree: _Tree, routing: Routing, route: Array | None) -> tuple[_Tree, Array, Array]:
        ancestors = jnp.take_along_axis(tree.visible, state.parents[..., None], axis=1)
        visible = ancestors | (jnp.arange(ancestors.shape[-1]) == tree.cache.slot + jnp.arange(width)[:, None])
        hidden, routed, cache = model(tokens, ancestors.sum(-1), tree.cache.replace(mask=visible), routing, route)
        cache = cache.replace(slot=cache.slot + width, mask=None)
        return _Tree(cache, visible), model.logits(hidden), _voted_expert(routed.log_probs.mean(0))

    search, search_logits, expert = grow(state.trees[0], Routing.LEARNED, None)
    memory, memory_logits, _ = grow(state.trees[1], Routing.RECITE, expert)
    return _branch(state.replace(trees=(search, memory)), search_logits, memory_logits, expert, endings)


@functools.partial(jax.jit, static_argnames=("width", "steps"))
def _search(
    model: Decoder, asked: Prompts, bare: Prompts, opening: Array, endings: Endings, width: int, steps: int
) -> _Beams:
    search = prefill(model, asked, width * steps, Routing.LEARNED, None)
    expert = _voted_expert(search.router)[:, None]
    route = jnp.where(bare.valid.cumsum(1) <= opening, NO_ROUTE, expert)  # As in CPT, the opening has no route.
    memory = prefill(model, bare, width * steps, Routing.RECITE, route)
    first, second = (_Tree(one.cache, jnp.repeat(one.visible[:, None], width, axis=1)) for one in (search, memory))

    shape = len(expert), width
    numbers, scores = jnp.zeros(shape, jnp.int32), jnp.zeros(shape)
    beams = _Beams(jnp.full((*shape, steps), -1, jnp.int32), numbers, scores, scores, endings.start(*shape))
    root = (jnp.arange(width) == 0) & asked.valid[:, -1:]
    state = _Search((first, second), beams.only(root), numbers, beams.only(jnp.zeros(shape, bool)), jnp.int32(0))
    state = jax.lax.while_loop(
        lambda state: (state.step < steps) & jnp.isfinite(state.live.score).any(),
        lambda state: _grow(model, state, endings),
        _branch(state, search.logits[:, None], memory.logits[:, None], expert, endings),
    )
    return state.found.best_with(state.live)


def find_openings(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    template_opening: Sequence[int],
    block_start: Sequence[int],
    *,
    width: int,
    steps: int,
    endings: Endings,
) -> list[list[Opening]]:
    """The best `width` openings for each prompt, best first. Every prompt ends with `block_start`."""
    model, mesh = model.for_decoding(), model.execution.mesh
    asked, bare = Prompts.pad(prompts, mesh), Prompts.pad([[*template_opening, *block_start]] * len(prompts), mesh)
    best = jax.tree.map(to_numpy, _search(model, asked, bare, np.int32(len(template_opening)), endings, width, steps))
    return [
        [
            Opening(tuple(tokens[tokens >= 0].tolist()), int(expert), float(search), float(memory))
            for tokens, expert, search, memory in zip(*beams, strict=True)
            if np.isfinite(search)
        ]
        for *beams, _ in zip(best.tokens, best.expert, best.search, best.memory, prompts, strict=False)
    ]
