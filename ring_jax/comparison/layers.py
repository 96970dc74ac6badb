"""The Parametric Knowledge Score (Tang et al., 2025): how much each layer's MLP changes the prediction."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ring_jax.comparison.parts.readers import Trace
from ring_jax.decode.prefill import lone_row
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.parallel.sharding import put_rows

RESPONSE_TOKENS = 32
"""Each token costs two passes over the vocabulary in every layer, so a longer response is cut."""

Known = dict[tuple[tuple[int, ...], tuple[int, ...]], np.ndarray]
"""By prompt and response."""


def jensen_shannon(logits: Float[Array, "2 *tokens vocab"]) -> Float[Array, "*tokens"]:
    log_probs = jax.nn.log_softmax(logits)
    middle = jax.nn.logsumexp(log_probs, axis=0) - jnp.log(2)
    return jnp.sum(jnp.exp(log_probs) * (log_probs - middle), axis=-1).mean(0).clip(0, jnp.log(2))


@functools.partial(jax.jit, static_argnames="routing")
def _scores(model: Decoder, tokens: Array, route: Array, address: Array, positions: Array, routing: Routing) -> Array:
    states = model.around_mlps(tokens, routing, route, address)[:, :, 0, positions]
    return jax.lax.map(lambda pair: jensen_shannon(model.logits(model.final_norm(pair))), states)


def _of_tokens(trace: Trace, opening: int) -> Float[np.ndarray, "layer token"]:
    mesh, response = trace.model.execution.mesh, trace.response[:RESPONSE_TOKENS]
    ids = trace.prompt + response
    tokens = lone_row(ids, mesh, 256)
    route = np.full_like(tokens, trace.route)
    address = np.zeros((*tokens.shape, trace.model.arch.embed), np.float32)
    if trace.address is None:
        route[:, :opening] = NO_ROUTE
    else:
        address[:, len(trace.prompt) - 1 :] = trace.address
    predicting = (len(trace.prompt) - 1 + np.arange(RESPONSE_TOKENS)).clip(max=len(ids) - 1)
    rows, routes, addresses = (put_rows(array, mesh) for array in (tokens, route, address))
    scores = _scores(trace.model, rows, routes, addresses, predicting, trace.routing)
    return np.asarray(scores)[:, : len(response)]


def knowledge_scores(traces: Sequence[Trace], opening: int, known: Known | None = None) -> list[float]:
    """For each layer, the mean over response tokens. `opening` is the length of the chat template's.

    `known` keeps the scores of the Basic Expert's responses. It must be given with one model only.
    """

    def of_tokens(trace: Trace) -> np.ndarray:
        kept = known if known is not None and trace.routing is Routing.BASIC else {}
        if (key := (tuple(trace.prompt), tuple(trace.response))) not in kept:
            kept[key] = _of_tokens(trace, opening)
        return kept[key]

    scores = [of_tokens(trace) for trace in traces if trace.response]
    return np.concatenate(scores, axis=1).mean(1).tolist() if scores else []
