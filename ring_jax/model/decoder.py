"""A Llama or Qwen decoder whose top layers are Mixtures of Memory Experts."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.attention import Attention, Cache, Packed
from ring_jax.model.config import Architecture, Execution, Experts
from ring_jax.model.experts import NO_ROUTE, MemoryExperts, Route, Routed, Routing
from ring_jax.model.layers import MLP, Hidden, Init, RMSNorm
from ring_jax.sharding import constrain

View = TypeVar("View", Packed, Cache)
Tokens = Int[Array, "batch length"]

_LOGIT_CHUNK = 128


class Layers(nnx.Module):
    """Consecutive layers of one kind, with their parameters stacked for `lax.scan`."""

    def __init__(self, arch: Architecture, expert_count: int, init: Init) -> None:
        self.attention_norm = RMSNorm("attention_norm", arch.embed, arch.norm_epsilon, init)
        self.attention = Attention(arch, init)
        self.mlp_norm = RMSNorm("mlp_norm", arch.embed, arch.norm_epsilon, init)
        self.mlp = MLP(arch, init)
        self.experts = MemoryExperts(arch, expert_count, init) if expert_count else None


class Decoder(nnx.Module):
    def __init__(
        self, arch: Architecture, experts: Experts, execution: Execution, init: Callable[[range | None], Init]
    ) -> None:
        """`init(layers)` gives parameters stacked over those layers, and `init(None)` the others."""
        self.arch, self.experts, self.execution = arch, experts, execution
        upper = experts.layers(arch)
        self.embedding = init(None)("embedding", (arch.vocab, arch.embed), ("vocab", "embed"))
        self.lower = Layers(arch, 0, init(range(upper.start))) if upper.start else None
        self.upper = Layers(arch, experts.count, init(upper))
        self.final_norm = RMSNorm("final_norm", arch.embed, arch.norm_epsilon, init(None))
        self.head = None if arch.tied_head else init(None)("head", (arch.vocab, arch.embed), ("vocab", "embed"))

    def __call__(
        self,
        tokens: Tokens,
        positions: Tokens,
        view: View,
        routing: Routing = Routing.LEARNED,
        route: Route | None = None,
    ) -> tuple[Hidden, Routed, View]:
        """Returns the final hidden states, what the routers did, and `view` with any cache brought up to date."""
        execution = self.execution
        routing = Routing.KNOWLEDGE if routing is Routing.LEARNED and not self.experts.routed else routing
        routes = jnp.full_like(tokens, NO_ROUTE) if route is None else route
        rotation = self.arch.rope.rotation(positions, self.arch.head_dim)

        def by_rows(x: Hidden) -> Hidden:
            return constrain(x, execution.mesh, "batch", None, None)

        def step(carry: tuple, scanned: tuple[Layers, Array]) -> tuple[tuple, Routed | None]:
            (x, view), (layer, index) = carry, scanned
            y, view = layer.attention(layer.attention_norm(x), rotation, view, index, execution)
            x = by_rows(x + y)
            if layer.experts is None:
                y, routed = layer.mlp(layer.mlp_norm(x)), None
            else:
                y, routed = layer.experts(layer.mlp_norm(x), layer.mlp, routing, routes, execution.mesh)
            return (by_rows(x + y), view), routed

        scan = functools.partial(jax.lax.scan, jax.checkpoint(step, prevent_cse=False) if execution.remat else step)
        carry = by_rows(self.embedding[...][tokens].astype(execution.dtype)), view
        first = self.experts.layers(self.arch).start
        if self.lower is not None:
            carry, _ = scan(carry, (self.lower, jnp.arange(first)))
        (x, view), routed = scan(carry, (self.upper, jnp.arange(first, self.arch.layers)))
        assert routed is not None
        return self.final_norm(x), routed, view

    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        head = (self.embedding if self.head is None else self.head)[...].astype(hidden.dtype)
        logits = jnp.einsum("ble,ve->blv", hidden, head, preferred_element_type=jnp.float32)
        return constrain(logits, self.execution.mesh, "batch", None, "vocab")

    def log_probs(
        self, hidden: Hidden, targets: Tokens, wanted: Bool[Array, "batch length"], temperature: float = 1.0
    ) -> Float[Array, "batch length"]:
        """The float32 log-probability of each wanted target, and 0 elsewhere.

        Logits exist for one chunk of positions at a time, in the backward pass too. Wanted positions are moved to
        the front of each row, so that the chunks of prompts and padding are skipped.
        """
        batch, length = targets.shape
        order = jnp.argsort(~wanted, axis=1)

        def chunks(x: Array) -> Array:
            x = jax.vmap(lambda row, index: row[index])(x, order)
            x = jnp.pad(x, ((0, 0), (0, -length % _LOGIT_CHUNK)) + ((0, 0),) * (x.ndim - 2))
            return x.reshape(batch, -1, _LOGIT_CHUNK, *x.shape[2:]).swapaxes(0, 1)

        def score(hidden: Hidden, targets: Tokens) -> Array:
            logits = self.logits(hidden) / temperature
            is_target = targets[..., None] == jnp.arange(self.arch.vocab)  # Unlike a gather, this shards by vocabulary.
            return jnp.sum(logits, axis=-1, where=is_target) - jax.nn.logsumexp(logits, axis=-1)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def score_if_wanted(chunk: tuple[Hidden, Tokens, Array]) -> Array:
            hidden, targets, wanted = chunk
            return jax.lax.cond(wanted.any(), score, lambda *_: jnp.zeros(targets.shape), hidden, targets)

        scores = jax.lax.map(score_if_wanted, (chunks(hidden), chunks(targets), chunks(wanted)))
        scores = jnp.take_along_axis(scores.swapaxes(0, 1).reshape(batch, -1), jnp.argsort(order, axis=1), axis=1)
        return jnp.where(wanted, scores, 0)


def causal(tokens: Tokens) -> tuple[Tokens, Packed]:
    """The positions and the view for rows that each hold one plain sequence."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return positions, Packed(jnp.ones_like(tokens), jnp.zeros(tokens.shape, bool))
