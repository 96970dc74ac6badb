"""How likely the model finds given continuations."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.hosts import to_numpy
from ring_jax.inference.prefill import bucket, lone_row, padded_rows
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import Routing
from ring_jax.sharding import put_rows


@functools.partial(jax.jit, static_argnames="routing")
def _log_probs(model: Decoder, tokens: Array, wanted: Array, routing: Routing) -> Array:
    hidden, _, _ = model(tokens, *causal(tokens), routing)
    return model.log_probs(hidden, jnp.roll(tokens, -1, axis=1), wanted)


def log_likelihoods(
    model: Decoder, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], routing: Routing = Routing.LEARNED
) -> np.ndarray:
    """The total log-probability of each (prompt, continuation) pair's continuation, as one batch."""
    mesh = model.execution.mesh
    shape = padded_rows(len(pairs), mesh), bucket(max(len(prompt) + len(rest) for prompt, rest in pairs))
    tokens, wanted = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, (prompt, rest) in enumerate(pairs):
        end = len(prompt) + len(rest)
        tokens[row, :end] = [*prompt, *rest]
        wanted[row, len(prompt) - 1 : end - 1] = True
    return to_numpy(_log_probs(model, put_rows(tokens, mesh), put_rows(wanted, mesh), routing))[: len(pairs)].sum(1)


@jax.jit
def _branch_log_probs(model: Decoder, tokens: Array, targets: Array, positions: Array, branches: Array) -> Array:
    """Branch 0 is the trunk, and padding is -1."""
    seen = (branches[:, None] == 0) | (branches[:, None] == branches[..., None])
    cache = Cache.empty(model.arch, model.execution, *tokens.shape).replace(mask=jnp.tril(seen))
    return model.log_probs(model(tokens, positions, cache, Routing.BASIC)[0], targets, branches > 0)


def branch_log_likelihoods(
    model: Decoder, trees: Sequence[tuple[Sequence[int], Sequence[Sequence[int]]]]
) -> list[list[float]]:
    """The base model's log-probability of each continuation of each prompt. A prompt is run once for them all."""
    rows = []
    for (*trunk, fork), rests in trees:
        row = [(token, 0, position, 0) for position, token in enumerate(trunk)]
        for branch, rest in enumerate(rests, 1):
            row += [(*pair, len(trunk) + i, branch) for i, pair in enumerate(itertools.pairwise([fork, *rest]))]
        rows.append(row)
    mesh = model.execution.mesh
    table = np.tile(np.array([0, 0, 0, -1], np.int32), (padded_rows(len(rows), mesh), bucket(max(map(len, rows))), 1))
    for padded, row in zip(table, rows, strict=False):
        padded[: len(row)] = row
    log_probs = to_numpy(_branch_log_probs(model, *(put_rows(column, mesh) for column in np.moveaxis(table, -1, 0))))
    return [
        [float(values[branches == 1 + i].sum()) for i in range(len(rests))]
        for (_, rests), values, branches in zip(trees, log_probs, table[..., -1], strict=False)
    ]


@jax.jit
def _logits(model: Decoder, tokens: Array) -> Array:
    return model.logits(model(tokens, *causal(tokens))[0])[0]


def logits(model: Decoder, token_ids: Sequence[int]) -> np.ndarray:
    """[length, vocabulary], with learned routing."""
    mesh = model.execution.mesh
    return to_numpy(_logits(model, put_rows(lone_row(token_ids, mesh), mesh)))[: len(token_ids)]
