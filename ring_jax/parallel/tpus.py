"""What there is to know of each TPU generation and slice, without having one. It imports no JAX."""

import dataclasses
import math
from typing import ClassVar, Self

from ring_jax.errors import RingError, require
from ring_jax.parallel.chips import GIB, Chip

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")


@dataclasses.dataclass(frozen=True)
class Generation(Chip):
    """A JAX device is a chip, or half of one on TPU7x."""

    topologies: tuple[str, ...]
    gke_accelerator: str
    runtime: str | None
    """The TPU VM image. None where Google's queued resources do not offer the generation."""

    @property
    def cores(self) -> int:
        """What a chip counts for in a slice's name."""
        return 1 if self.topologies is _FLAT else 2


GENERATIONS = (
    Generation(
        "v4",
        ("TPU v4",),
        _CUBIC,
        memory=int(30.75 * GIB),
        flops=2.75e14,
        memory_bandwidth=1.23e12,
        link_bandwidth=9e10,
        gke_accelerator="tpu-v4-podslice",
        runtime="tpu-ubuntu2204-base",
    ),
    Generation(
        "v5e",
        ("TPU v5e", "TPU v5 lite"),
        _FLAT,
        memory=int(15.75 * GIB),
        flops=1.97e14,
        memory_bandwidth=8.2e11,
        link_bandwidth=9e10,
        gke_accelerator="tpu-v5-lite-podslice",
        runtime="v2-alpha-tpuv5-lite",
    ),
    Generation(
        "v5p",
        ("TPU v5p", "TPU v5"),
        _CUBIC,
        memory=int(95.73 * GIB),
        flops=4.59e14,
        memory_bandwidth=2.46e12,
        link_bandwidth=1.8e11,
        gke_accelerator="tpu-v5p-slice",
        runtime="v2-alpha-tpuv5",
    ),
    Generation(
        "v6e",
        ("TPU v6e", "TPU v6 lite"),
        _FLAT,
        memory=int(31.24 * GIB),
        flops=9.2e14,
        memory_bandwidth=1.64e12,
        link_bandwidth=1.8e11,
        gke_accelerator="tpu-v6e-slice",
        runtime="v2-alpha-tpuv6e",
    ),
    Generation(
        "tpu7x",
        ("TPU7x",),
        _CUBIC,
        memory=int(94.74 * GIB),
        flops=1.155e15,
        memory_bandwidth=3.7e12,
        link_bandwidth=9e10,
        gke_accelerator="tpu7x",
        runtime=None,
    ),
)
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: Generation
    topology: str
    platform: ClassVar[str] = "tpu"

    @classmethod
    def named(cls, name: str) -> Self:
        """From a name such as v5e-16, whose number counts chips on v5e and v6e, and cores on the others."""
        family, _, size = name.strip().lower().rpartition("-")
        generation = next((one for one in GENERATIONS if one.name == _ALIASES.get(family, family)), None)
        if generation is None:
            names = ", ".join(one.name for one in GENERATIONS)
            raise RingError(f"{name!r} is not a TPU type. Give one of {names} with a size, such as v5e-16.")
        slices = {str(one.size): one for one in (cls(generation, topology) for topology in generation.topologies)}
        require(size in slices, f"There is no {name}. The sizes of {generation.name} are {', '.join(slices)}.")
        return slices[size]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def size(self) -> int:
        return self.chips * self.generation.cores

    @property
    def devices(self) -> int:
        return self.size if self.generation.name == "tpu7x" else self.chips

    @property
    def hosts(self) -> int:
        return 1 if self.generation.topologies is _FLAT and self.chips <= 8 else self.chips // 4

    @property
    def accelerator_type(self) -> str:
        """The name that gcloud knows it by."""
        return str(self).replace("v5e", "v5litepod")

    def __str__(self) -> str:
        return f"{self.generation.name}-{self.size}"
