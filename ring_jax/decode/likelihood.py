"""How likely the model finds given continuations."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ring_jax.decode.prefill import bucket, chunked, lone_row, padded_rows
from ring_jax.model.attention import Cache
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import Routing
from ring_jax.parallel.hosts import to_numpy
from ring_jax.parallel.sharding import put_rows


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
def _branch_log_probs(
    model: Decoder, tokens: Array, targets: Array, positions: Array, branches: Array, favoured: Array, bonus: Array
) -> Array:
    """Branch 0 is the trunk, and padding is -1. Each row's `favoured` tokens gain their `bonus`, as in the sampler."""
    seen = jnp.tril((branches[:, None] == 0) | (branches[:, None] == branches[..., None]))
    cache = Cache.empty(model.arch, model.execution, *tokens.shape).replace(mask=seen)
    hidden = model(tokens, positions, cache, Routing.BASIC)[0]
    plain = model.log_probs(hidden, targets, branches > 0)
    # A bonus changes the softmax's denominator by the favoured tokens alone, so no other logit is needed again.
    lead = model.logits_of(hidden, favoured[:, None]) - model.logits_of(hidden, targets[..., None])
    is_target = (targets[..., None] == favoured[:, None]) & (branches > 0)[..., None]
    uses = jnp.tril(seen, -1).astype(jnp.float32) @ is_target
    left = jnp.where(uses > 0, 0, bonus[:, None])
    added = jax.nn.logsumexp(plain[..., None] + lead + left, axis=-1, b=-jnp.expm1(-left))  # log Σ p (e^bonus - 1)
    return plain + jnp.sum(left * is_target, axis=-1) - jax.nn.softplus(added)


def branch_log_likelihoods(
    model: Decoder,
    trees: Sequence[tuple[Sequence[int], Sequence[Sequence[int]]]],
    bonuses: Sequence[Mapping[int, float]] = (),
) -> list[list[float]]:
    """The base model's log-probability of each continuation of each prompt. A prompt is run once for them all.

    `bonuses` are the sampler's, for each prompt.
    """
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
    favoured = np.zeros((len(table), bucket(max(map(len, bonuses), default=0))), np.int32)
    gains = np.zeros(favoured.shape, np.float32)
    for i, bonus in enumerate(bonuses):
        favoured[i, : len(bonus)], gains[i, : len(bonus)] = [*bonus], [*bonus.values()]
    arrays = (put_rows(array, mesh) for array in (*np.moveaxis(table, -1, 0), favoured, gains))
    log_probs = to_numpy(_branch_log_probs(model, *arrays))
    return [
        [float(values[branches == 1 + i].sum()) for i in range(len(rests))]
        for (_, rests), values, branches in zip(trees, log_probs, table[..., -1], strict=False)
    ]


@jax.jit
def _next_logits(model: Decoder, tokens: Array, lasts: Array, wanted: Array) -> Array:
    positions, view = causal(tokens)
    hidden = model(tokens, jnp.minimum(positions, lasts[:, None]), view, Routing.BASIC)[0]
    last = jnp.take_along_axis(hidden, lasts[:, None, None], axis=1)
    return model.logits_of(last, jnp.tile(wanted, (len(tokens), 1, 1)))[:, 0]


def next_token_logits(model: Decoder, prompts: Sequence[Sequence[int]], wanted: np.ndarray) -> np.ndarray:
    """[prompt, wanted], from the base model. Where padding is dear, each prompt is run alone."""
    mesh, found = model.execution.mesh, []
    for some in chunked(prompts, len(prompts) if model.backend.pads_cheaply else 1):
        tokens = np.zeros((padded_rows(len(some), mesh), bucket(max(map(len, some)))), np.int32)
        lasts = np.zeros(len(tokens), np.int32)
        for row, prompt in enumerate(some):
            tokens[row, : len(prompt)], lasts[row] = prompt, len(prompt) - 1
        logits = _next_logits(model.for_decoding(), put_rows(tokens, mesh), put_rows(lasts, mesh), wanted)
        found.append(to_numpy(logits)[: len(some)])
    return np.concatenate(found)


@jax.jit
def _logits(model: Decoder, tokens: Array, length: Array) -> Array:
    positions, view = causal(tokens)  # LongRoPE must not count the padding.
    return model.logits(model(tokens, positions.clip(max=length - 1), view)[0])[0]


def logits(model: Decoder, token_ids: Sequence[int]) -> np.ndarray:
    """[length, vocabulary], with learned routing."""
    mesh = model.execution.mesh
    tokens = put_rows(lone_row(token_ids, mesh), mesh)
    return to_numpy(_logits(model, tokens, np.int32(len(token_ids))))[: len(token_ids)]
