"""The settings of the hardware, which are no part of the experiment."""

import dataclasses
from typing import Literal

from ring_jax.errors import require

Kernels = Literal["xla", "pallas", "interpret", "interpret_gpu"]
"""None, those of the devices at hand, or a TPU's or a GPU's in Pallas's interpreter."""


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
    cache_megabytes: int | None = None
    """The host memory in which CPT may keep the corpus's states below the experts: left alone, a quarter of it."""
    input_workers: int = 0
    """The processes on each host that make batches. With 0, one thread does."""

    def __post_init__(self) -> None:
        for name in ("device_tokens", "decode_batch", "host_timeout"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"Hardware.{name} must be at least 1.")
        for name in ("cache_megabytes", "input_workers"):
            require((getattr(self, name) or 0) >= 0, f"Hardware.{name} must not be negative.")
