"""How likely the model finds given continuations."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ring_jax.hosts import to_numpy
from ring_jax.inference.prefill import bucket, padded_rows
from ring_jax.model.decoder import Decoder, causal
from ring_jax.model.experts import Routing
from ring_jax.sharding import put_rows


@functools.partial(jax.jit, static_argnames="routing")
def _log_probs(model: Decoder, tokens: Array, wanted: Array, routing: Routing) -> Array:
    hidden, _, _ = model(tokens, *causal(tokens), routing)
    return model.log_probs(hidden, jax.numpy.roll(tokens, -1, axis=1), wanted)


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
def _logits(model: Decoder, tokens: Array) -> Array:
    return model.logits(model(tokens, *causal(tokens))[0])[0]


def logits(model: Decoder, token_ids: Sequence[int]) -> np.ndarray:
    """[length, vocabulary], with learned routing."""
    mesh = model.execution.mesh
    tokens = np.zeros((padded_rows(1, mesh), bucket(len(token_ids))), np.int32)
    tokens[0, : len(token_ids)] = token_ids
    return to_numpy(_logits(model, put_rows(tokens, mesh)))[: len(token_ids)]
