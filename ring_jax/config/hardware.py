"""The settings of the hardware, which are no part of the experiment."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from ring_jax.errors import require
from ring_jax.model.config import Kernels
from ring_jax.model.decoder import Decoder


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A `None` is chosen for the devices at hand."""

    mesh: dict[str, int] | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    attention: Kernels | None = None
    remat: bool | None = None
    device_tokens: int | None = None
    """The most tokens that a device takes in one microbatch."""
    decode_batch: int | None = None
    """How many sequences are decoded at once."""
    host_timeout: int = 300
    """The seconds that a host waits for the others to start."""
    cache_megabytes: int = 1024
    """The host memory in which CPT may keep a small corpus's states below the experts. 0 turns that off."""
    input_workers: int = 0
    """The processes on each host that make batches. With 0, one thread does."""

    def __post_init__(self) -> None:
        for name in ("device_tokens", "decode_batch", "host_timeout"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"Hardware.{name} must be at least 1.")
        for name in ("cache_megabytes", "input_workers"):
            require(getattr(self, name) >= 0, f"Hardware.{name} must not be negative.")

    def cache_tokens(self, model: Decoder) -> int:
        """There is no cache on several hosts, or where every layer has experts."""
        token_bytes = model.arch.embed * jnp.dtype(model.execution.dtype).itemsize
        return 0 if model.lower is None or jax.process_count() > 1 else self.cache_megabytes * 10**6 // token_bytes
