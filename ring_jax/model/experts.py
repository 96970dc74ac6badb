"""The Mixture-of-Memory Experts: Knowledge Experts, and the router that chooses between them and the Basic Expert."""

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Float, Int

from ring_jax.model.backends.generic import Backend
from ring_jax.model.config import Architecture
from ring_jax.model.layers import MLP, Hidden, Init
from ring_jax.settings.experts import Experts

Route = Int[Array, "batch length"]
"""For each token: `BASIC`, a Knowledge Expert counted from 1, `NO_ROUTE` or `ANY_KNOWLEDGE`."""
BASIC = 0
NO_ROUTE = -1
ANY_KNOWLEDGE = -2
"""The router chooses, but not the Basic Expert."""


class Routing(enum.Enum):
    """Which experts a pass can use. It is static, so that an expert that no token can reach is not computed."""

    LEARNED = enum.auto()
    """The router chooses, except for tokens that are given a route."""
    BASIC = enum.auto()
    """The base model."""
    KNOWLEDGE = enum.auto()
    """Every token goes to the Knowledge Expert of its route, or else to the first."""
    RECITE = enum.auto()
    """As `KNOWLEDGE`, behind the base model's gate: the memory as CPT wrote it, before the search gate trained."""
    RECITE_BY_ROW = enum.auto()
    """As `RECITE`, for rows whose tokens all have one route."""


class Routed(struct.PyTreeNode):
    """What the routers did. The decoder stacks these by layer."""

    log_probs: Float[Array, "*layer batch length choices"]
    choice: Int[Array, "*layer batch length"]
    inputs: Float[Array, "*layer batch length embed"]


class Router(nnx.Module):
    """`softmax(W h)`. W starts at zero, where the tie goes to the Basic Expert."""

    def __init__(self, arch: Architecture, count: int, init: Init) -> None:
        self.basic_row = init("router", (1, arch.embed), (None, None))
        self.knowledge_rows = init("router", (count, arch.embed), (None, None))

    def __call__(self, x: Hidden) -> Float[Array, "batch length choices"]:
        rows = jnp.concatenate([self.basic_row[...], self.knowledge_rows[...]])
        # The router reads the hidden state, but its losses must not reshape it through the gates below.
        x = jax.lax.stop_gradient(x).astype(jnp.float32)
        return jax.nn.log_softmax(jnp.einsum("ble,ce->blc", x, rows, precision="highest"))


class MemoryExperts(nnx.Module):
    """What RING adds to a layer. Each Knowledge Expert starts as a copy of the Basic Expert."""

    def __init__(self, arch: Architecture, experts: Experts, init: Init) -> None:
        count, gated = experts.count, experts.gated
        self.count, self.router = count, Router(arch, count, init) if gated else None
        inward = (count, arch.embed, arch.mlp), ("expert", "embed", "mlp")
        self.search_gate = init("search_gate", *inward) if gated else None
        self.memory_up = init("memory_up", *inward)
        self.memory_down = init("memory_down", (count, arch.mlp, arch.embed), ("expert", "mlp", "embed"))

    def __call__(
        self,
        x: Hidden,
        basic: MLP,
        routing: Routing,
        route: Route,
        backend: Backend,
        finish: Callable[[Hidden], Hidden],
    ) -> tuple[Hidden, Routed]:
        """`finish` is applied to the chosen expert's output."""
        seen, several = jax.lax.stop_gradient(x), self.count > 1
        log_probs = jnp.zeros((*route.shape, 0)) if self.router is None else self.router(x)
        if routing is Routing.BASIC or (routing is Routing.LEARNED and self.router is None):
            return finish(basic(x)), Routed(log_probs, jnp.full_like(route, BASIC), seen)
        if routing is not Routing.LEARNED:
            choice = jnp.maximum(route, 1)
            gate = self.search_gate if routing is Routing.KNOWLEDGE and self.search_gate is not None else basic.gate
            weights = gate, self.memory_up, self.memory_down
            among = backend.experts_by_row if routing is Routing.RECITE_BY_ROW else backend.experts
            y = among(x, choice, weights) if several else backend.mlp(x, *weights)
            return finish(y), Routed(log_probs, choice, seen)

        assert self.search_gate is not None
        free = [log_probs.argmax(-1), 1 + log_probs[..., 1:].argmax(-1)]
        choice = jnp.select([route == NO_ROUTE, route == ANY_KNOWLEDGE], free, route)
        weights = self.search_gate, self.memory_up, self.memory_down
        y = backend.experts(x, choice, weights) if several else backend.one_expert(x, choice != BASIC, weights)
        y += backend.one_expert(x, choice == BASIC, (basic.gate, basic.up, basic.down))
        y = finish(y)  # A norm that came after the factor below would cancel its gradient.
        # An argmax has no gradient. p / stop_gradient(p) is exactly 1, and gives the router one.
        chosen = jnp.take_along_axis(log_probs, choice[..., None], axis=-1)
        # Where the Basic Expert was no option, p is among the others.
        chosen -= (route[..., None] == ANY_KNOWLEDGE) * jax.nn.logsumexp(log_probs[..., 1:], axis=-1, keepdims=True)
        return y * jnp.exp(chosen - jax.lax.stop_gradient(chosen)).astype(y.dtype), Routed(log_probs, choice, seen)
