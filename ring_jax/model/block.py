"""A transformer block, whose MLP may be a Mixture-of-Memory Experts."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array

from ring_jax.model.attention import Attention, View
from ring_jax.model.backends.choice import backend
from ring_jax.model.config import Architecture, Execution
from ring_jax.model.experts import MemoryExperts, Route, Routed, Routing
from ring_jax.model.layers import MLP, Hidden, Init, RMSNorm
from ring_jax.model.rope import Rotation
from ring_jax.platform.sharding import constrain


class Pass(NamedTuple):
    """What is the same for every layer of a forward pass."""

    rotation: Rotation
    routing: Routing
    route: Route
    execution: Execution

    def by_rows(self, x: Hidden) -> Hidden:
        return constrain(x, self.execution.mesh, "batch", None, None)


class Inside(NamedTuple):
    before_mlp: Hidden
    routed: Routed | None


class Block(nnx.Module):
    """A decoder holds consecutive blocks as one, with their parameters stacked for `lax.scan`."""

    def __init__(self, arch: Architecture, expert_count: int, init: Init) -> None:
        self.attention_norm = RMSNorm("attention_norm", arch.embed, arch.norm_epsilon, init)
        self.attention = Attention(arch, init)
        self.mlp_norm = RMSNorm("mlp_norm", arch.embed, arch.norm_epsilon, init)
        self.mlp = MLP(arch, init)
        self.experts = MemoryExperts(arch, expert_count, init) if expert_count else None

    def __call__(self, x: Hidden, view: View, layer: Array, given: Pass) -> tuple[Hidden, View, Inside]:
        y, view = self.attention(self.attention_norm(x), given.rotation, view, layer, given.execution)
        x = given.by_rows(x + y)
        if self.experts is None:
            y, routed = self.mlp(self.mlp_norm(x)), None
        else:
            y, routed = self.experts(self.mlp_norm(x), self.mlp, given.routing, given.route, backend(given.execution))
        return given.by_rows(x + y), view, Inside(x, routed)
