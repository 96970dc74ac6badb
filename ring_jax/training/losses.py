"""The losses. Each, like its metrics, is a sum under normalised weights, so it adds up over microbatches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ring_jax.data.batch import Batch
from ring_jax.model.attention import Packed
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import BASIC, NO_ROUTE, Routed, Routing
from ring_jax.model.layers import Hidden
from ring_jax.parallel.sharding import after
from ring_jax.training import gspo

Metrics = dict[str, Array]
LossFn = Callable[[Decoder, Any, Routing], tuple[Float[Array, ""], Metrics]]


def forward(model: Decoder, batch: Batch, routing: Routing, sealed: bool = True) -> tuple[Hidden, Routed]:
    view = Packed(batch.segment_ids, batch.is_context, sealed, batch.shared_prefix, batch.longest)
    tokens, route, address = batch.tokens, batch.route, None
    if batch.address is not None:
        assert model.address_table is not None
        address = jnp.where(batch.address[..., None] > 0, model.address_table.addresses[...][batch.address - 1], 0)
        tokens = after(address, tokens, model.execution.mesh)
    if routing is Routing.LEARNED:  # A route that names an expert is then only a label.
        route = jnp.where(route >= BASIC, NO_ROUTE, route)
    return model(tokens, batch.positions, view, routing, route, batch.below_experts, address)[:2]


def target_log_probs(
    model: Decoder, batch: Batch, routing: Routing, *, sealed: bool = True, temperature: float = 1.0
) -> tuple[Float[Array, "row length"], Routed]:
    hidden, routed = forward(model, batch, routing, sealed)
    return model.log_probs(hidden, batch.targets, batch.weights > 0, temperature), routed


def _routing_metrics(routed: Routed, batch: Batch) -> Metrics:
    return {
        "knowledge_share": jnp.sum((routed.choice != BASIC) * batch.route_weights, axis=(1, 2)),
        "router_accuracy": jnp.sum((routed.choice == batch.route).mean(0) * batch.route_weights),
    }


def router_loss(routed: Routed, batch: Batch, margin: float, decision_margin: float) -> Float[Array, ""]:
    """Cross-entropy in which the Basic Expert, where it is the label, is handicapped by a margin."""
    in_response = batch.weights > 0
    decides = in_response & ~jnp.roll(in_response, 1, axis=-1)
    handicap = (batch.route == BASIC) * jnp.where(decides, decision_margin, margin)
    log_probs = jax.nn.log_softmax(routed.log_probs.at[..., BASIC].add(-handicap))
    labels = batch.route[..., None] == jnp.arange(log_probs.shape[-1])
    return -jnp.sum(log_probs.mean(0) * labels * batch.route_weights[..., None])


@dataclasses.dataclass(frozen=True)
class DCALoss:
    """The weighted sum, over the views, of the mean negative log-likelihood of their target blocks."""

    total_weight: float
    sealed: bool

    def __call__(self, model: Decoder, batch: Batch, routing: Routing) -> tuple[Array, Metrics]:
        log_probs, routed = target_log_probs(model, batch, routing, sealed=self.sealed)
        return -self.total_weight * jnp.sum(batch.weights * log_probs), _routing_metrics(routed, batch)


@dataclasses.dataclass(frozen=True)
class RecitalLoss:
    """The mean negative log-likelihood of pieces, given their addresses, among the tokens that the corpus uses."""

    temperature: float

    def __call__(self, model: Decoder, batch: Batch, routing: Routing) -> tuple[Array, Metrics]:
        assert model.address_table is not None
        hidden, vocabulary = forward(model, batch, routing)[0], model.address_table.vocabulary[...]
        log_probs = model.log_probs_among(vocabulary, hidden, batch.targets, batch.weights > 0, self.temperature)
        return -jnp.sum(batch.weights * log_probs), {}


@dataclasses.dataclass(frozen=True)
class SupervisedLoss:
    """Cross-entropy on the response and on each layer's router."""

    router_weight: float
    margin: float = 0.0
    decision_margin: float = 0.0

    def __call__(self, model: Decoder, batch: Batch, routing: Routing) -> tuple[Array, Metrics]:
        log_probs, routed = target_log_probs(model, batch, routing)
        response = -jnp.sum(batch.weights * log_probs)
        router = router_loss(routed, batch, self.margin, self.decision_margin) * model.experts.routed
        metrics = {"response_loss": response, "router_loss": router, **_routing_metrics(routed, batch)}
        return response + self.router_weight * router, metrics


@dataclasses.dataclass(frozen=True)
class GSPOLoss:
    """Minus the mean clipped objective over responses. A response's weights sum to 1, whatever its length."""

    temperature: float
    clip_low: float
    clip_high: float

    def __call__(self, model: Decoder, batch: Batch, routing: Routing) -> tuple[Array, Metrics]:
        assert batch.old_log_probs is not None and batch.advantages is not None
        log_probs, routed = target_log_probs(model, batch, routing, temperature=self.temperature)
        ratios = gspo.sequence_ratios(log_probs, batch.old_log_probs, batch.segment_ids, batch.weights > 0)
        objective = gspo.clipped_objective(ratios, batch.advantages, self.clip_low, self.clip_high)
        metrics = {
            "ratio": jnp.sum(batch.weights * ratios),
            "clipped": jnp.sum(batch.weights * (objective < ratios * batch.advantages)),
            **_routing_metrics(routed, batch),
        }
        return -jnp.sum(batch.weights * objective), metrics
