"""Chooses a mesh and a microbatch for accelerators, from an estimate of memory. `train` and `plan` both use it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from ring_jax.model.config import Architecture
from ring_jax.parallel.devices import DEVICE_TOKENS, chip_of, chosen, expert_axis
from ring_jax.parallel.memory import MemoryEstimate
from ring_jax.parallel.sharding import Device
from ring_jax.settings import Settings
from ring_jax.settings.hardware import Hardware

_USABLE_SHARE = 0.95
_SMALLER = [(True, DEVICE_TOKENS >> n) for n in range(4)]
_PREFERRED = {
    "tpu": _SMALLER,
    # Recomputing the layers costs a GPU more than a smaller microbatch does.
    "gpu": [(False, 16384), (False, 8192), (False, 4096), (True, 16384), (True, 8192), *_SMALLER],
}
"""Values of `remat` and `device_tokens`, the quickest first."""
_GPU_DECODE_ROWS = (128, 64, 32, 16, 8)


def fitted(settings: Settings, arch: Architecture, devices: Sequence[Device]) -> Hardware:
    """The least tensor parallelism, and then the quickest microbatch, that should fit. What the user set is kept."""
    hardware, platform, memory = settings.hardware, devices[0].platform, memory_of(devices[0])
    if not memory:
        return hardware
    room = _USABLE_SHARE * memory

    def rough(option: Hardware) -> MemoryEstimate:
        return MemoryEstimate(settings, arch, chosen(option, settings.experts, devices), platform == "gpu")

    options = [
        _filled(hardware, mesh=mesh, device_tokens=tokens, remat=remat)
        for mesh in _meshes(settings, arch, len(devices))
        for remat, tokens in _PREFERRED[platform]
    ]
    best = min(options, key=lambda option: max(rough(option).peak(), room))
    if platform != "gpu":
        return best
    shards = len(devices) // (best.mesh or {}).get("tensor", 1)
    options = [_filled(best, decode_batch=rows * shards) for rows in _GPU_DECODE_ROWS]
    return min(options, key=lambda option: max(rough(option).sampling().peak_bytes, room))


def _filled(hardware: Hardware, **values: Any) -> Hardware:
    return dataclasses.replace(hardware, **{name: x for name, x in values.items() if getattr(hardware, name) is None})


def memory_of(device: Device) -> int | None:
    """A GPU that is at hand says how much of it JAX may take."""
    if device.platform == "gpu" and isinstance(device, jax.Device):
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    chip = chip_of(device)
    return chip.memory if chip else None


def _meshes(settings: Settings, arch: Architecture, devices: int) -> list[dict[str, int]]:
    """A row cannot be split but by `tensor`, so a batch with fewer rows than devices starts with more of it.

    `fsdp` splits nothing unless it divides the model's width, so on 6 or 12 devices a factor of 3 is left to `data`.
    """
    expert = expert_axis(settings.experts, devices)
    rest = devices // expert
    sizes = [size for size in range(1, rest + 1) if math.gcd(rest, arch.kv_heads, arch.mlp) % size == 0]
    rows = settings.cpt.rows or devices
    busy = [size for size in sizes if devices // size <= rows] or sizes[-1:]
    return [{"fsdp": math.gcd(rest // tensor, arch.embed), "expert": expert, "tensor": tensor} for tensor in busy]
