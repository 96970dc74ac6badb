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
        def norm(name: str, is_there: bool) -> RMSNorm | None:
            return RMSNorm(name, arch.embed, arch, init) if is_there else None

        self.attention_norm = norm("attention_norm", arch.pre_norms)
        self.attention = Attention(arch, init)
        self.attended_norm = norm("attended_norm", arch.post_norms)
        self.mlp_norm = norm("mlp_norm", arch.pre_norms)
        self.mlp = MLP(arch, init)
        self.experts = MemoryExperts(arch, experts, init) if experts else None
        self.mlp_output_norm = norm("mlp_output_norm", arch.post_norms)
        self.layer_scale = init("layer_scale", (1,), (None,)) if arch.layer_scales else None
        self.residual_scale = arch.residual_scale

    def __call__(self, x: Hidden, view: View, layer: Array, given: Pass) -> tuple[Hidden, View, Inside]:
        with jax.named_scope("attention"):
            y = (self.attention_norm or _unchanged)(x)
            y, view = self.attention(y, given.places, view, layer, given.backend.execution)
        x = given.by_rows(x + self.residual_scale * (self.attended_norm or _unchanged)(y))
        with jax.named_scope("mlp" if self.experts is None else "experts"):
            y, finish = (self.mlp_norm or _unchanged)(x), self.mlp_output_norm or _unchanged
            if self.experts is None:
                y, routed = finish(self.mlp(y)), None
            else:
                y, routed = self.experts(y, self.mlp, given.routing, given.route, given.backend, finish)
        y = given.by_rows(x + self.residual_scale * y)
        return y if self.layer_scale is None else y * self.layer_scale[...].astype(y.dtype), view, Inside(x, routed)


def _unchanged(x: Hidden) -> Hidden:
    return x
