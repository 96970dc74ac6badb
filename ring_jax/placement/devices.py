"""Turns the devices at hand into a mesh, a precision and a microbatch. None of this is part of the experiment."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ring_jax.config.hardware import Hardware
from ring_jax.errors import require
from ring_jax.model.config import Execution, Experts
from ring_jax.platform.sharding import batch_shards, make_mesh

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
        kind = f"{mesh.size} x {mesh.devices.flat[0].device_kind}" + (f" ({axes})" if axes else "")
        return f"{kind}, {jnp.dtype(self.execution.dtype).name}, {self.execution.attention} attention"


def place(hardware: Hardware, experts: Experts, devices: Sequence[jax.Device] | None = None) -> Placement:
    devices = devices or jax.devices()
    platform = devices[0].platform
    accelerated = platform != "cpu"
    expert = math.gcd(experts.count, len(devices))
    mesh = make_mesh(
        {"fsdp": len(devices) // expert, "expert": expert} if hardware.mesh is None else hardware.mesh, devices
    )
    attention = hardware.attention or ("pallas" if platform == "tpu" else "xla")
    require(
        attention != "pallas" or platform == "tpu", "Hardware.attention = 'pallas' needs a TPU. Use 'interpret' here."
    )
    execution = Execution(
        mesh,
        dtype=jnp.dtype(hardware.dtype or ("bfloat16" if accelerated else "float32")),
        attention=attention,
        remat=accelerated if hardware.remat is None else hardware.remat,
    )
    device_tokens = hardware.device_tokens or (DEVICE_TOKENS if accelerated else 1024)
    return Placement(execution, device_tokens, hardware.decode_batch or max(32, 8 * batch_shards(mesh) * accelerated))
