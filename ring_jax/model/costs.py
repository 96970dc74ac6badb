"""Counts of a model's parameters and arithmetic, from its shape."""

from collections.abc import Collection

from ring_jax.model.config import Architecture
from ring_jax.settings.experts import Experts


def layer_parameters(arch: Architecture) -> int:
    """In the matrices of one of the base model's layers."""
    return 2 * arch.embed * arch.head_dim * (arch.heads + arch.kv_heads) + 3 * arch.embed * arch.mlp


def base_parameters(arch: Architecture) -> int:
    return arch.layers * layer_parameters(arch) + (2 - arch.tied_head) * arch.vocab * arch.embed


def expert_parameters(arch: Architecture, experts: Experts, names: Collection[str] | None = None) -> int:
    """In the Knowledge Experts' matrices, or in those that are named. Routers are too small to count."""
    matrices = (3 if experts.gated else 2) if names is None else len(set(names) - {"router"})
    return matrices * len(experts.layers(arch)) * experts.count * arch.embed * arch.mlp


def _attention_flops(arch: Architecture, length: int, layers: range) -> int:
    """For the mean token of a causal row. It sees half of the row, or in a local layer at most its window."""
    window = min(arch.window or length, length)
    twice_seen = (2 * window - window**2 // max(length, 1) if n in arch.local_layers else length for n in layers)
    return 2 * sum(twice_seen) * arch.heads * arch.head_dim


def forward_flops(arch: Architecture, length: int) -> int:
    matrices = 2 * (arch.layers * layer_parameters(arch) + arch.embed * arch.vocab)
    return matrices + _attention_flops(arch, length, range(arch.layers))


def update_flops(arch: Architecture, experts: Experts, length: int, trains: Collection[str]) -> int:
    """What one token needs in an update: one expert a layer, causal attention, and nothing computed twice."""
    upper = experts.layers(arch)
    matrices = 2 * (len(upper) * layer_parameters(arch) + arch.embed * arch.vocab)
    backward = matrices + 2 * _attention_flops(arch, length, upper)
    return forward_flops(arch, length) + backward + 2 * expert_parameters(arch, experts, trains) // experts.count
