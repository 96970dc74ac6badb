"""Chooses a mesh and a microbatch for a TPU slice, from an estimate of memory. `train` and `plan` both use it."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from ring_jax.config.hardware import Hardware
from ring_jax.config.settings import Settings
from ring_jax.model import costs
from ring_jax.model.config import Architecture
from ring_jax.placement.devices import DEVICE_TOKENS
from ring_jax.platform.tpus import generation_of

_LONGEST_DEFAULT_ROW = 2048
_USABLE_SHARE = 0.95


def fitted(settings: Settings, arch: Architecture, devices: Sequence[jax.Device]) -> Hardware:
    """The least tensor parallelism, and then the largest microbatch, that should fit. What the user set is kept."""
    hardware, generation = settings.hardware, generation_of(devices[0].device_kind)
    if generation is None:
        return hardware
    options = [
        dataclasses.replace(hardware, mesh=mesh, device_tokens=tokens)
        for mesh in (_meshes(settings, arch, len(devices)) if hardware.mesh is None else [hardware.mesh])
        for tokens in ([hardware.device_tokens] if hardware.device_tokens else [DEVICE_TOKENS >> n for n in range(4)])
    ]
    room = _USABLE_SHARE * generation.memory
    return min(options, key=lambda option: max(estimated_bytes(settings, arch, option), room))


def _meshes(settings: Settings, arch: Architecture, devices: int) -> list[dict[str, int]]:
    """A row cannot be split but by `tensor`, so a batch with fewer rows than devices starts with more of it."""
    expert = math.gcd(settings.experts.count, devices)
    rest = devices // expert
    sizes = [size for size in range(1, rest + 1) if math.gcd(rest, arch.kv_heads, arch.mlp) % size == 0]
    rows = settings.cpt.rows or devices
    busy = [size for size in sizes if devices // size <= rows] or sizes[-1:]
    return [{"fsdp": rest // tensor, "expert": expert, "tensor": tensor} for tensor in busy]


def estimated_bytes(settings: Settings, arch: Architecture, hardware: Hardware) -> float:
    """A device's peak in the largest stage. It is a rough count: `plan` has the compiler's figure."""
    assert hardware.mesh is not None and hardware.device_tokens
    experts, width = settings.experts, 4 if hardware.dtype == "float32" else 2
    fsdp, expert, tensor = (max(hardware.mesh.get(axis, 1), 1) for axis in ("fsdp", "expert", "tensor"))
    weights = width * costs.base_parameters(arch) + 4 * costs.expert_parameters(arch, experts)
    # A layer is gathered while the one before it runs, and so is the head.
    gathered = width * (3 * costs.layer_parameters(arch) + arch.vocab * arch.embed) / tensor
    peaks = []
    for stage in (settings.cpt, settings.sft, settings.rl):
        # Two moments, the gradient and its sum over microbatches. SFT also keeps its best parameters.
        state = 4 * (4 + (stage is settings.sft)) * costs.expert_parameters(arch, experts, stage.trains)
        tokens = max(hardware.device_tokens, stage.length or _LONGEST_DEFAULT_ROW)
        activations = width * tokens * ((len(experts.layers(arch)) + 8) * arch.embed + 8 * expert * arch.mlp / tensor)
        peaks.append((weights + state) / (fsdp * expert * tensor) + gathered + activations)
    return max(peaks)
