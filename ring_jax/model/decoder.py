"""A Llama or Qwen decoder whose top layers are Mixtures of Memory Experts."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model import head
from ring_jax.model.attention import Attention, Cache, Packed, Watched
from ring_jax.model.backends.per_layer import is_one_cpu, scan_layers, unstacked
from ring_jax.model.config import Architecture, Execution, Experts
from ring_jax.model.experts import NO_ROUTE, MemoryExperts, Route, Routed, Routing
from ring_jax.model.index import Index
from ring_jax.model.layers import MLP, Hidden, Init, RMSNorm
from ring_jax.model.reader import Reader
from ring_jax.platform.sharding import constrain

T = TypeVar("T")
View = TypeVar("View", Packed, Cache, Watched)
Tokens = Int[Array, "batch length"]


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
        self.index: Index | None = nnx.data(None)
        """It has a row for each unit, so it is set once the corpus is known, and only while it trains."""
        self.reader: Reader | None = nnx.data(None)
        """Likewise set only while it trains."""

    def __call__(
        self,
        tokens: Tokens,
        positions: Tokens,
        view: View,
        routing: Routing = Routing.LEARNED,
        route: Route | None = None,
        below_experts: Hidden | None = None,
        address: Hidden | None = None,
    ) -> tuple[Hidden, Routed, View]:
        """Returns the final hidden states, what the routers did, and `view` with any cache brought up to date.

        Given `below_experts`, the states that the method of that name returns, it starts from those.
        `address` is added to those states, in units of each one's length.
        """
        mixture = self._mlp(routing, jnp.full_like(tokens, NO_ROUTE) if route is None else route)
        x, view = self.below_experts(tokens, positions, view) if below_experts is None else (below_experts, view)
        x = x if address is None else _addressed(x, address)
        (x, view), routed = self._through(self.upper, self.experts.layers(self.arch), mixture, x, positions, view)
        return self.final_norm(x), routed, view

    def below_experts(self, tokens: Tokens, positions: Tokens, view: View) -> tuple[Hidden, View]:
        """The states that reach the first layer with experts. None of RING's stages changes them."""
        x = self.embedding[...][tokens].astype(self.execution.dtype)
        if self.lower is None:
            return x, view
        numbers = range(self.experts.layers(self.arch).start)
        return self._through(self.lower, numbers, self._mlp(Routing.BASIC, tokens), x, positions, view)[0]

    def around_mlps(
        self, tokens: Tokens, routing: Routing, route: Route, address: Hidden
    ) -> Float[Array, "layer 2 batch length embed"]:
        """The residual stream before and after each layer's MLP, for rows that each hold one plain sequence."""

        def watched(layer: Layers, x: Hidden) -> tuple[Hidden, Array]:
            y, _ = self._mlp(routing, route)(layer, x)
            return y, jnp.stack([x, x + y])

        x, upper, seen = self.embedding[...][tokens].astype(self.execution.dtype), self.experts.layers(self.arch), []
        for layers, numbers in ((self.lower, range(upper.start)), (self.upper, upper)):
            if layers is not None:
                x = _addressed(x, address) if layers is self.upper else x
                (x, _), states = self._through(layers, numbers, watched, x, *causal(tokens))
                seen.append(states)
        return jnp.concatenate(seen)

    def attending(
        self, tokens: Tokens, positions: Tokens, mask: Array, pools: Float[Array, "batch pool length"]
    ) -> tuple[Hidden, Hidden, Float[Array, "layer batch heads pool length"]]:
        """The base model's states below the experts, its final ones, and where each pool of queries looked."""
        view = Watched(mask, pools, jnp.zeros((len(pools), self.arch.heads, *pools.shape[1:])))
        x, upper, seen = self.embedding[...][tokens].astype(self.execution.dtype), self.experts.layers(self.arch), []
        mlp = self._mlp(Routing.BASIC, jnp.full_like(tokens, NO_ROUTE))
        for layers, numbers in ((self.lower, range(upper.start)), (self.upper, upper)):
            if layers is not None:
                below = x
                (x, _), looks = self._through(layers, numbers, mlp, x, positions, view)
                seen.append(looks)
        return below, self.final_norm(x), jnp.concatenate(seen)

    def _mlp(self, routing: Routing, route: Route) -> Callable[[Layers, Hidden], tuple[Hidden, Any]]:
        """What a layer's second half adds to the residual stream, and what its router did, if it has one."""
        routing = Routing.KNOWLEDGE if routing is Routing.LEARNED and not self.experts.routed else routing

        def mlp(layer: Layers, x: Hidden) -> tuple[Hidden, Routed | None]:
            if layer.experts is None:
                return layer.mlp(layer.mlp_norm(x)), None
            return layer.experts(layer.mlp_norm(x), layer.mlp, routing, route, self.execution.mesh)

        return mlp

    def _through(
        self,
        layers: Layers,
        numbers: range,
        mlp: Callable[[Layers, Hidden], tuple[Hidden, T]],
        x: Hidden,
        positions: Tokens,
        view: View,
    ) -> tuple[tuple[Hidden, View], T]:
        """Stacks what `mlp` reports of each layer, or what a `Watched` view saw there."""
        execution, rotation = self.execution, self.arch.rope.rotation(positions, self.arch.head_dim)

        def by_rows(x: Hidden) -> Hidden:
            return constrain(x, execution.mesh, "batch", None, None)

        def step(carry: tuple, layer: Layers, index: Array) -> tuple[tuple, T | Array]:
            x, view = carry
            y, view = layer.attention(layer.attention_norm(x), rotation, view, index, execution)
            x = by_rows(x + y)
            y, routed = mlp(layer, x)
            return (by_rows(x + y), view), view.seen if isinstance(view, Watched) else routed

        body = jax.checkpoint(step, prevent_cse=False) if execution.remat else step
        # On a CPU, a scan copies all that it saves for the backward pass.
        unroll = (
            layers is self.upper and isinstance(view, Packed) and is_one_cpu(execution.mesh) and not execution.remat
        )
        return scan_layers(body, (by_rows(x), view), layers, numbers, unroll)

    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        return head.logits(hidden, self._head, self.execution.mesh)

    def logits_of(self, hidden: Hidden, tokens: Int[Array, "batch #length few"]) -> Float[Array, "batch length few"]:
        rows = self._head[tokens].astype(hidden.dtype)
        return jnp.einsum("ble,blfe->blf", hidden, rows, preferred_element_type=jnp.float32)

    def log_probs(
        self, hidden: Hidden, targets: Tokens, wanted: Bool[Array, "batch length"], temperature: float = 1.0
    ) -> Float[Array, "batch length"]:
        """The float32 log-probability of each wanted target, and 0 elsewhere."""
        return head.log_probs(hidden, self._head, targets, wanted, temperature, self.execution.mesh)

    def log_probs_among(
        self,
        vocabulary: Int[Array, " few"],
        hidden: Hidden,
        targets: Tokens,
        wanted: Bool[Array, "batch length"],
        temperature: float,
    ) -> Float[Array, "batch length"]:
        """The same, where only the tokens of a sorted `vocabulary` can be written."""
        places = jnp.searchsorted(vocabulary, targets)
        return head.log_probs(hidden, self._head[vocabulary], places, wanted, temperature, self.execution.mesh)

    @property
    def _head(self) -> Array:
        return (self.embedding if self.head is None else self.head)[...]

    def detach_heads(self) -> tuple[Index | None, Reader | None]:
        """Programs that run the decoder then take no arguments for them."""
        (index, reader), self.index, self.reader = (self.index, self.reader), None, None
        return index, reader

    def for_decoding(self) -> Self:
        """The same model, in the form that is quickest for a few tokens at a time."""
        if not is_one_cpu(self.execution.mesh):
            return self
        model = jax.tree.map(lambda leaf: leaf, self)
        model.lower, model.upper = unstacked((model.lower, model.upper))
        return model


def _addressed(x: Hidden, address: Hidden) -> Hidden:
    return x + (address * jnp.linalg.norm(x.astype(jnp.float32), axis=-1, keepdims=True)).astype(x.dtype)


def causal(tokens: Tokens) -> tuple[Tokens, Packed]:
    """The positions and the view for rows that each hold one plain sequence."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return positions, Packed(jnp.ones_like(tokens), jnp.zeros(tokens.shape, bool))
