"""A transformer block, whose MLP may be a Mixture-of-Memory Experts."""

from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array

from ring_jax.model.attention import Attention, View
from ring_jax.model.backends.generic import Backend
from ring_jax.model.config import Architecture
from ring_jax.model.experts import MemoryExperts, Route, Routed, Routing
from ring_jax.model.layers import MLP, Hidden, Init, RMSNorm
from ring_jax.model.positions import Positions
from ring_jax.parallel.sharding import constrain
from ring_jax.settings.experts import Experts


class Pass(NamedTuple):
    """What is the same for every layer of a forward pass."""

    places: Positions
    routing: Routing
    route: Route
    backend: Backend

    def by_rows(self, x: Hidden) -> Hidden:
        return constrain(x, self.backend.mesh, "batch", None, None)


class Inside(NamedTuple):
    before_mlp: Hidden
    routed: Routed | None


class Block(nnx.Module):
    """A decoder holds consecutive blocks as one, with their parameters stacked for `lax.scan`."""

    def __init__(self, arch: Architecture, experts: Experts | None, init: Init) -> None:
        self.attention_norm = RMSNorm("attention_norm", arch.embed, arch, init)
        self.attention = Attention(arch, init)
        self.mlp_norm = RMSNorm("mlp_norm", arch.embed, arch, init)
        self.mlp = MLP(arch, init)
        self.experts = MemoryExperts(arch, experts, init) if experts else None
        sandwich = arch.sandwich_norms
        self.attended_norm = RMSNorm("attended_norm", arch.embed, arch, init) if sandwich else None
        self.mlp_output_norm = RMSNorm("mlp_output_norm", arch.embed, arch, init) if sandwich else None

    def __call__(self, x: Hidden, view: View, layer: Array, given: Pass) -> tuple[Hidden, View, Inside]:
        with jax.named_scope("attention"):
            y, view = self.attention(self.attention_norm(x), given.places, view, layer, given.backend.execution)
        x = given.by_rows(x + (self.attended_norm or _unchanged)(y))
        finish = self.mlp_output_norm or _unchanged
        with jax.named_scope("mlp" if self.experts is None else "experts"):
            if self.experts is None:
                y, routed = finish(self.mlp(self.mlp_norm(x))), None
            else:
                y, routed = self.experts(self.mlp_norm(x), self.mlp, given.routing, given.route, given.backend, finish)
        return given.by_rows(x + y), view, Inside(x, routed)


def _unchanged(x: Hidden) -> Hidden:
    return x
