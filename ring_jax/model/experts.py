"""The Mixture-of-Memory Experts: Knowledge Experts, and the router that chooses between them and the Basic Expert."""

import enum
import math

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from ring_jax.model.backends.per_layer import PerLayer, is_one_cpu
from ring_jax.model.config import Architecture
from ring_jax.model.expert_parallel import apply_experts, apply_to_chosen
from ring_jax.model.layers import MLP, Hidden, Init, project, swiglu

Route = Int[Array, "batch length"]
"""For each token: `BASIC`, a Knowledge Expert counted from 1, `NO_ROUTE` or `ANY_KNOWLEDGE`."""
BASIC = 0
NO_ROUTE = -1
ANY_KNOWLEDGE = -2
"""The router chooses, but not the Basic Expert."""

_CHUNK, _FEWEST_ROWS = 128, 8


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
    """As `RECITE`, for rows whose tokens all have one route. A CPU then needs no product for the other experts."""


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

    def __init__(self, arch: Architecture, count: int, init: Init) -> None:
        self.router = Router(arch, count, init)
        self.search_gate = init("search_gate", (count, arch.embed, arch.mlp), ("expert", "embed", "mlp"))
        self.memory_up = init("memory_up", (count, arch.embed, arch.mlp), ("expert", "embed", "mlp"))
        self.memory_down = init("memory_down", (count, arch.mlp, arch.embed), ("expert", "mlp", "embed"))

    def __call__(self, x: Hidden, basic: MLP, routing: Routing, route: Route, mesh: Mesh) -> tuple[Hidden, Routed]:
        log_probs, seen = self.router(x), jax.lax.stop_gradient(x)
        several = log_probs.shape[-1] > 2
        if routing is Routing.BASIC:
            return basic(x), Routed(log_probs, jnp.full_like(route, BASIC), seen)
        if routing is not Routing.LEARNED:
            choice = jnp.maximum(route, 1)
            gate = self.search_gate if routing is Routing.KNOWLEDGE else basic.gate
            if not several:
                y = swiglu(x, gate, self.memory_up, self.memory_down)
            elif routing is Routing.RECITE_BY_ROW and is_one_cpu(mesh):
                y = self._by_row(x, choice[:, 0] - 1, gate)
            else:
                y = self._among_several(x, choice, gate, mesh)
            return y, Routed(log_probs, choice, seen)

        free = [log_probs.argmax(-1), 1 + log_probs[..., 1:].argmax(-1)]
        choice = jnp.select([route == NO_ROUTE, route == ANY_KNOWLEDGE], free, route)
        if several:
            y = self._among_several(x, choice, self.search_gate, mesh)
        else:
            y = _if_chosen(x, choice != BASIC, (self.search_gate, self.memory_up, self.memory_down), mesh)
        y += _if_chosen(x, choice == BASIC, (basic.gate, basic.up, basic.down), mesh)
        # An argmax has no gradient. p / stop_gradient(p) is exactly 1, and gives the router one.
        chosen = jnp.take_along_axis(log_probs, choice[..., None], axis=-1)
        # Where the Basic Expert was no option, p is among the others.
        chosen -= (route[..., None] == ANY_KNOWLEDGE) * jax.nn.logsumexp(log_probs[..., 1:], axis=-1, keepdims=True)
        return y * jnp.exp(chosen - jax.lax.stop_gradient(chosen)).astype(y.dtype), Routed(log_probs, choice, seen)

    def _by_row(self, x: Hidden, expert: Int[Array, " batch"], gate: nnx.Param) -> Hidden:
        up, down = (weight[...][expert].astype(x.dtype) for weight in (self.memory_up, self.memory_down))
        return (jax.nn.silu(project(x, gate)) * (x @ up)) @ down

    def _among_several(self, x: Hidden, choice: Route, gate: nnx.Param, mesh: Mesh) -> Hidden:
        if isinstance(self.memory_up.get_value(), PerLayer):
            return _in_turn(x, choice, (gate, self.memory_up, self.memory_down))
        gates, up, down = (weight[...].astype(x.dtype) for weight in (gate, self.memory_up, self.memory_down))
        return apply_experts(x, choice - 1, jnp.broadcast_to(gates, up.shape), up, down, mesh)


def _if_chosen(x: Hidden, chosen: Bool[Array, "batch length"], weights: tuple[nnx.Param, ...], mesh: Mesh) -> Hidden:
    """One expert's output for the tokens that chose it, and zeros for the rest."""
    if isinstance(weights[0].get_value(), PerLayer):
        return _in_chunks(x, chosen, weights)
    # Sorting the tokens gains nothing where `ragged_dot` is dense, or where reading the weights is the whole cost.
    if is_one_cpu(mesh) or x.shape[1] == 1:
        return jnp.where(chosen[..., None], swiglu(x, *weights), 0)
    gate, up, down = (weight[...].reshape(1, *weight.shape[-2:]).astype(x.dtype) for weight in weights)
    return apply_to_chosen(x, chosen, gate, up, down, mesh)


def _in_turn(x: Hidden, choice: Route, weights: tuple[nnx.Param, ...]) -> Hidden:
    """Several experts on a CPU that is decoding. Only those that some token chose are read."""

    def add(expert: Array, y: Hidden) -> Hidden:
        own, chosen = [nnx.Param(weight.get_value().of_expert(expert)) for weight in weights], choice == expert + 1
        return jax.lax.cond(chosen.any(), lambda: jnp.where(chosen[..., None], swiglu(x, *own), y), lambda: y)

    return jax.lax.fori_loop(0, weights[-1].get_value().experts, add, jnp.zeros_like(x))


def _in_chunks(x: Hidden, chosen: Bool[Array, "batch length"], weights: tuple[nnx.Param, ...]) -> Hidden:
    """The same for a CPU that is decoding. An expert that no token chose is not even read."""
    rows, order = x.reshape(-1, x.shape[-1]), jnp.argsort(~chosen.ravel())

    def fill(y: Array, some: Array) -> Array:
        return y.at[some].set(swiglu(rows[some], *weights), unique_indices=True) if some.size else y

    y = jnp.zeros_like(rows)
    if len(rows) > _CHUNK:
        chunks = order.reshape(-1, math.gcd(len(rows), _CHUNK))
        y = jax.lax.fori_loop(0, -(-chosen.sum() // chunks.shape[1]), lambda i, y: fill(y, chunks[i]), y)
    else:
        # Few rows take one product, since each reads the whole matrix. Only a step, run often, is worth four sizes.
        size = max(_FEWEST_ROWS, -(-len(rows) // 4)) if x.shape[1] == 1 else len(rows)
        branches = [lambda y, end=end: fill(y, order[:end]) for end in range(0, len(rows) + size, size)]
        y = jax.lax.switch(-(-chosen.sum() // size), branches, y)
    return jnp.where(chosen[..., None], y.reshape(x.shape), 0)
