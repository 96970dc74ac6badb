"""Counts of a model's parameters and arithmetic, from its shape."""

from collections.abc import Collection

from ring_jax.model.config import Architecture, Experts


def layer_parameters(arch: Architecture) -> int:
    """In the matrices of one of the base model's layers."""
    return 2 * arch.embed * arch.head_dim * (arch.heads + arch.kv_heads) + 3 * arch.embed * arch.mlp


def base_parameters(arch: Architecture) -> int:
    return arch.layers * layer_parameters(arch) + (2 - arch.tied_head) * arch.vocab * arch.embed


def expert_parameters(arch: Architecture, experts: Experts, names: Collection[str] | None = None) -> int:
    """In the Knowledge Experts' matrices, or in those that are named. Routers are too small to count."""
    matrices = 3 if names is None else len(set(names) - {"router"})
    return matrices * len(experts.layers(arch)) * experts.count * arch.embed * arch.mlp


def _layer_flops(arch: Architecture, length: int) -> tuple[int, int]:
    """For one token of a causal row: in the matrices, and in attention."""
    return 2 * layer_parameters(arch), 2 * length * arch.heads * arch.head_dim


def forward_flops(arch: Architecture, length: int) -> int:
    return arch.layers * sum(_layer_flops(arch, length)) + 2 * arch.embed * arch.vocab


def update_flops(arch: Architecture, experts: Experts, length: int, trains: Collection[str]) -> int:
    """What one token needs in an update: one expert a layer, causal attention, and nothing computed twice."""
    matrices, attention = _layer_flops(arch, length)
    backward = len(experts.layers(arch)) * (matrices + 2 * attention) + 2 * arch.embed * arch.vocab
    return forward_flops(arch, length) + backward + 2 * expert_parameters(arch, experts, trains) // experts.count
