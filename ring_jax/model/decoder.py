"""A decoder whose top layers are Mixtures of Memory Experts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model import cross_entropy
from ring_jax.model.adapter import Adapter
from ring_jax.model.address_table import AddressTable, widened
from ring_jax.model.attention import Packed, View
from ring_jax.model.backends.choice import backend
from ring_jax.model.backends.generic import Backend
from ring_jax.model.backends.per_layer import PerLayer, scan_layers
from ring_jax.model.block import Block, Inside, Pass
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.experts import NO_ROUTE, Route, Routed, Routing
from ring_jax.model.layers import Hidden, Init, RMSNorm
from ring_jax.model.positions import Positions
from ring_jax.settings.experts import Experts

Tokens = Int[Array, "batch length"]
Keep = Callable[[Hidden, Any, Inside], Any]
"""From a block's results, what is to be stacked over the layers."""

Addresses = Float[Array, "batch length width"]


class Decoder(nnx.Module):
    def __init__(
        self, arch: Architecture, experts: Experts, execution: Execution, init: Callable[[range | None], Init]
    ) -> None:
        """`init(layers)` gives parameters stacked over those layers, and `init(None)` the others."""
        self.arch, self.experts, self.execution = arch, experts, execution
        upper = experts.layers(arch)
        self.embedding = init(None)("embedding", (arch.vocab, arch.embed), ("vocab", "embed"))
        self.lower = Block(arch, None, init(range(upper.start))) if upper.start else None
        self.upper = Block(arch, experts, init(upper))
        self.final_norm = RMSNorm("final_norm", arch.embed, arch, init(None))
        self.head = None if arch.tied_head else init(None)("head", (arch.vocab, arch.embed), ("vocab", "embed"))
        self.address_table: AddressTable | None = nnx.data(None)
        """It has a row for each unit, so it is set once the corpus is known, and only while it trains."""
        self.adapter: Adapter | None = nnx.data(None)
        self.encoder: Any = nnx.data(None)
        """A `QueryEncoder`."""
        self.key_shifts: nnx.Param | None = nnx.data(None)
        """What training adds to each unit's key. These three are likewise set only while they train."""

    def __call__(
        self,
        tokens: Tokens,
        positions: Tokens,
        view: View,
        routing: Routing = Routing.LEARNED,
        route: Route | None = None,
        below_experts: Hidden | None = None,
        address: Addresses | None = None,
    ) -> tuple[Hidden, Routed, View]:
        """Returns the final hidden states, what the routers did, and `view` with any cache brought up to date.

        Given `below_experts`, the states that the method of that name returns, it starts from those.
        `address` is added to those states, in units of each one's length.
        """
        given = self._pass(positions, view, routing, route)
        x, view = self.below_experts(tokens, positions, view) if below_experts is None else (below_experts, view)
        x = x if address is None else _addressed(x, address)
        x, view, routed = self._through(self.upper, x, view, given, lambda x, view, inside: inside.routed)
        return self.final_norm(x) * self.arch.logit_scale, routed, view

    def below_experts(self, tokens: Tokens, positions: Tokens, view: View) -> tuple[Hidden, View]:
        """The states that reach the first layer with experts. None of RING's stages changes them."""
        return self._through(self.lower, self.embedded(tokens), view, self._pass(positions, view), lambda *_: None)[:2]

    def around_mlps(
        self, tokens: Tokens, routing: Routing, route: Route, address: Addresses
    ) -> Float[Array, "layer 2 batch length embed"]:
        """The residual stream before and after each layer's MLP, for rows that each hold one plain sequence."""
        positions, view = causal(tokens)
        given = self._pass(positions, view, routing, route)

        def keep(x: Hidden, _: Any, inside: Inside) -> Array:
            return jnp.stack([inside.before_mlp, x])

        below, view, early = self._through(self.lower, self.embedded(tokens), view, given, keep)
        late = self._through(self.upper, _addressed(below, address), view, given, keep)[2]
        return late if early is None else jnp.concatenate([early, late])

    def lowest(self, count: int) -> Block:
        """So many of the base model's layers, as one stack."""
        upper = jax.tree.map(lambda leaf: leaf, self.upper)
        upper.experts = None
        stacks = [jax.tree.leaves(blocks) for blocks in (self.lower, upper) if blocks is not None]
        stacks = stacks[:1] if len(stacks[0][0]) >= count else stacks
        cut = [jnp.concatenate([stack[:count] for stack in own])[:count] for own in zip(*stacks, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(upper), cut)

    def through(self, lowest: Block, x: Hidden, positions: Tokens, view: View) -> Hidden:
        """The states after a stack that `lowest` gave."""
        norm = lowest.attention_norm or lowest.attended_norm
        assert norm is not None
        numbers = range(len(norm.scale[...]))
        return self._through(lowest, x, view, self._pass(positions, view), lambda *_: None, numbers)[0]

    @jax.named_scope("embedding")
    def embedded(self, tokens: Tokens) -> Hidden:
        x, scale = self.embedding[...][tokens].astype(self.execution.dtype), self.arch.embedding_scale
        return x if scale == 1 else x * scale

    def _pass(
        self, positions: Tokens, view: View, routing: Routing = Routing.BASIC, route: Route | None = None
    ) -> Pass:
        routing = Routing.KNOWLEDGE if routing is Routing.LEARNED and not self.experts.routed else routing
        route = jnp.full_like(positions, NO_ROUTE) if route is None else route
        return Pass(Positions.of(self.arch, positions, view), routing, route, self.backend)

    def _through(
        self, blocks: Block | None, x: Hidden, view: View, given: Pass, keep: Keep, numbers: range | None = None
    ) -> tuple[Hidden, View, Any]:
        if blocks is None:
            return x, view, None

        def step(carry: tuple[Hidden, View], block: Block, layer: Array) -> tuple[tuple[Hidden, View], Any]:
            x, view, inside = block(*carry, layer, given)
            return (x, view), keep(x, view, inside)

        upper, remat = self.experts.layers(self.arch), self.execution.remat
        numbers = numbers or (upper if blocks is self.upper else range(upper.start))
        unroll = blocks is self.upper and isinstance(view, Packed) and self.backend.unrolls_training and not remat
        body, widens = self.backend.checkpointed(step), self.backend.widens_bfloat16
        (x, view), kept = scan_layers(body, (given.by_rows(x), view), blocks, numbers, unroll=unroll, widens=widens)
        return x, view, kept

    @jax.named_scope("logits")
    def logits(self, hidden: Hidden) -> Float[Array, "batch length vocab"]:
        if self.head is not None and isinstance(form := self.head.get_value(), PerLayer):
            return cross_entropy.capped(form.times(hidden[0])[None], self.arch.logit_cap)
        return cross_entropy.logits(hidden, self._head, self.execution, self.arch.logit_cap)

    def logits_of(self, hidden: Hidden, tokens: Int[Array, "batch #length few"]) -> Float[Array, "batch length few"]:
        rows = self._head[tokens].astype(hidden.dtype)
        scores = jnp.einsum("ble,blfe->blf", hidden, rows, preferred_element_type=jnp.float32)
        return cross_entropy.capped(scores, self.arch.logit_cap)

    @jax.named_scope("cross_entropy")
    def log_probs(
        self, hidden: Hidden, targets: Tokens, wanted: Bool[Array, "batch length"], temperature: float = 1.0
    ) -> Float[Array, "batch length"]:
        """The float32 log-probability of each wanted target, and 0 elsewhere."""
        return cross_entropy.log_probs(
            hidden, self._head, targets, wanted, temperature, self.execution, self.arch.logit_cap
        )

    @jax.named_scope("cross_entropy")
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
        return cross_entropy.log_probs(
            hidden, self._head[vocabulary], places, wanted, temperature, self.execution, self.arch.logit_cap
        )

    def margins_among(
        self, vocabulary: Int[Array, " few"], hidden: Hidden, targets: Tokens, wanted: Bool[Array, "batch length"]
    ) -> Float[Array, "batch length"]:
        """How far each wanted target's logit is above those of the rest of a sorted `vocabulary`."""
        places = jnp.searchsorted(vocabulary, targets)
        return cross_entropy.margins(
            hidden, self._head[vocabulary], places, wanted, self.execution, self.arch.logit_cap
        )

    @property
    def _head(self) -> Array:
        return (self.embedding if self.head is None else self.head)[...]

    def bare(self) -> Self:
        """The same weights, without what is set only while it trains. Programs then take no arguments for that."""
        model = jax.tree.map(lambda leaf: leaf, self)
        model.address_table = model.adapter = model.encoder = model.key_shifts = None
        return model

    def adapted(self, adapter: Adapter | None) -> Self:
        """The same weights, with the adapter acting on every token that is run."""
        model, upper = self.bare(), self.experts.layers(self.arch)
        for blocks, layers in ((model.lower, range(upper.start)), (model.upper, upper)):
            if blocks is not None and adapter is not None:
                adapter.attach(blocks, layers)
        return model

    def for_decoding(self) -> Self:
        """The same model, in the form that is quickest for a few tokens at a time."""
        model = jax.tree.map(lambda leaf: leaf, self)
        model.lower, model.upper = self.backend.for_decoding((model.lower, model.upper))
        return model

    def for_one_row(self) -> Self:
        """The same for steps of a single token. Of the head's methods, it has only `logits`."""
        model = jax.tree.map(lambda leaf: leaf, self)
        matrix = (self.embedding if self.head is None else self.head).get_value()
        (model.lower, model.upper), form = self.backend.for_one_row((model.lower, model.upper), matrix)
        if isinstance(form, PerLayer):
            model.head = nnx.data(nnx.Param(form))
            # The weights are then the only reason for fewer bits: rounding one row between products costs time.
            model.execution = dataclasses.replace(self.execution, dtype=self.backend.cache_dtype)
        return model

    @property
    def backend(self) -> Backend:
        return backend(self.execution, self.arch.activation)


def _addressed(x: Hidden, address: Addresses) -> Hidden:
    return x + (widened(address, x.shape[-1]) * jnp.linalg.norm(x.astype(jnp.float32), axis=-1, keepdims=True)).astype(
        x.dtype
    )


def causal(tokens: Tokens) -> tuple[Tokens, Packed]:
    """The positions and the view for rows that each hold one plain sequence."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return positions, Packed(jnp.ones_like(tokens), jnp.zeros(tokens.shape, bool))
