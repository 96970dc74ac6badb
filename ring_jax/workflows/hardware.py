"""Turns the devices at hand into a mesh, a precision and a microbatch. None of this is part of the experiment."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from ring_jax.errors import require
from ring_jax.model.config import Execution, Experts
from ring_jax.model.decoder import Decoder
from ring_jax.sharding import batch_shards, make_mesh

DEVICE_TOKENS = 4096
"""Enough to keep a chip's matrix units busy. More gathers sharded weights less often, where there is memory for it."""


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A `None` is chosen for the devices at hand."""

    mesh: dict[str, int] | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    attention: Literal["xla", "pallas", "interpret"] | None = None
    remat: bool | None = None
    device_tokens: int | None = None
    """The most tokens that a device takes in one microbatch."""
    decode_batch: int | None = None
    """How many sequences are decoded at once."""
    host_timeout: int = 300
    """The seconds that a host waits for the others to start."""
    cache_megabytes: int = 1024
    """The host memory in which CPT may keep a small corpus's states below the experts. 0 turns that off."""

    def __post_init__(self) -> None:
        for name in ("device_tokens", "decode_batch", "host_timeout"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"Hardware.{name} must be at least 1.")
        require(self.cache_megabytes >= 0, "Hardware.cache_megabytes must not be negative.")

    def cache_tokens(self, model: Decoder) -> int:
        """There is no cache on several hosts, or where every layer has experts."""
        token_bytes = model.arch.embed * jnp.dtype(model.execution.dtype).itemsize
        return 0 if model.lower is None or jax.process_count() > 1 else self.cache_megabytes * 10**6 // token_bytes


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
