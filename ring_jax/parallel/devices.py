"""Turns the devices at hand into a mesh, a precision and a microbatch. None of this is part of the experiment."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice

from ring_jax.errors import require
from ring_jax.model.config import Execution
from ring_jax.parallel.chips import Chip
from ring_jax.parallel.gpus import CARDS, Cards
from ring_jax.parallel.sharding import Device, device_of, make_mesh, mesh_sizes
from ring_jax.parallel.tpus import GENERATIONS, Slice
from ring_jax.settings.experts import Experts
from ring_jax.settings.hardware import Hardware

DEVICE_TOKENS = 4096
"""Enough to keep a chip's matrix units busy. More gathers sharded weights less often, where there is memory for it."""


@dataclasses.dataclass(frozen=True)
class Placement:
    execution: Execution
    device_tokens: int
    decode_batch: int

    def __str__(self) -> str:
        mesh = self.execution.mesh
        axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
        kind = f"{mesh.size} x {device_of(mesh).device_kind}" + (f" ({axes})" if axes else "")
        return f"{kind}, {jnp.dtype(self.execution.dtype).name}, {self.execution.attention} attention"


def chip_of(device: Device) -> Chip | None:
    return next((chip for chip in (*GENERATIONS, *CARDS) if device.device_kind in chip.device_kinds), None)


def absent(target: Slice | Cards) -> list[AbstractDevice]:
    """Devices that can be planned and lowered for, on any machine."""
    return [AbstractDevice(target.generation.device_kinds[-1], 1, target.platform)] * target.devices


def _is_modern(device: Device) -> bool:
    """Whether it has bfloat16 and runs the kernels: a TPU, or an NVIDIA GPU from Ampere on."""
    if device.platform != "gpu":
        return device.platform == "tpu"
    return "NVIDIA" in device.device_kind and float(getattr(device, "compute_capability", 8)) >= 8


def expert_axis(experts: Experts, devices: int) -> int:
    """The most devices that each get an expert. If they cannot have equal numbers, the last ones have fewer."""
    return max(size for size in range(1, min(experts.count, devices) + 1) if devices % size == 0)


def chosen(hardware: Hardware, experts: Experts, devices: Sequence[Device]) -> Hardware:
    """With no `None` left, and a size for every axis of the mesh."""
    accelerated, modern = devices[0].platform != "cpu", _is_modern(devices[0])
    require(
        hardware.attention != "pallas" or modern,
        "Hardware.attention = 'pallas' needs a TPU, or an NVIDIA GPU from Ampere on. Use 'interpret' here.",
    )
    expert = expert_axis(experts, len(devices))
    sizes = {"fsdp": len(devices) // expert, "expert": expert} if hardware.mesh is None else hardware.mesh
    mesh = mesh_sizes(sizes, len(devices))
    return dataclasses.replace(
        hardware,
        mesh=mesh,
        dtype=hardware.dtype or ("bfloat16" if modern else "float32"),
        attention=hardware.attention or ("pallas" if modern else "xla"),
        remat=accelerated if hardware.remat is None else hardware.remat,
        device_tokens=hardware.device_tokens or (DEVICE_TOKENS if accelerated else 1024),
        decode_batch=hardware.decode_batch or max(32, 8 * len(devices) // mesh["tensor"] * accelerated),
    )


def place(hardware: Hardware, experts: Experts, devices: Sequence[Device] | None = None) -> Placement:
    devices = devices or jax.devices()
    made = chosen(hardware, experts, devices)
    assert made.mesh and made.attention and made.device_tokens and made.decode_batch
    execution = Execution(make_mesh(made.mesh, devices), jnp.dtype(made.dtype), made.attention, bool(made.remat))
    return Placement(execution, made.device_tokens, made.decode_batch)
