"""What there is to know of NVIDIA's GPUs without having one, and whether this machine has one. It imports no JAX."""

import dataclasses
import os
import subprocess
from typing import ClassVar, Self

from ring_jax.errors import RingError
from ring_jax.parallel.chips import GIB, Chip

_JAX_SHARE = 0.75  # Of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
_ON_A_HOST = 8
_BETWEEN_HOSTS = 5e10  # A 400 Gbit/s adapter for each GPU.


def _card(name: str, kinds: tuple[str, ...], gib: float, tflops: float, memory_rate: float, link_rate: float) -> Chip:
    """Its two rates are in GB a second."""
    rates = {"flops": tflops * 1e12, "memory_bandwidth": memory_rate * 1e9, "link_bandwidth": link_rate * 1e9}
    return Chip(name, tuple(f"NVIDIA {kind}" for kind in kinds), memory=int(_JAX_SHARE * gib * GIB), **rates)


CARDS = (
    _card("a100", ("A100-SXM4-80GB", "A100 80GB PCIe"), 79.1, 312, 2039, 300),
    _card("a100-40gb", ("A100-SXM4-40GB", "A100-PCIE-40GB"), 39.4, 312, 1555, 300),
    _card("h100", ("H100 80GB HBM3",), 79.1, 989, 3350, 450),
    _card("h200", ("H200",), 139.7, 989, 4800, 450),
    _card("b200", ("B200",), 178.3, 2250, 8000, 900),
    _card("l4", ("L4",), 22.0, 121, 300, 32),
    _card("l40s", ("L40S",), 44.4, 362, 864, 32),
    _card("rtx4090", ("GeForce RTX 4090",), 23.5, 165, 1008, 32),
    # Colab's. It has no bfloat16, so its rate is for float32.
    dataclasses.replace(_card("t4", (), 14.7, 8.1, 320, 16), device_kinds=("Tesla T4",)),
)


@dataclasses.dataclass(frozen=True)
class Cards:
    """Some GPUs of one kind. It is to them what a `Slice` is to TPUs."""

    card: Chip
    devices: int
    platform: ClassVar[str] = "gpu"

    @classmethod
    def named(cls, name: str) -> Self:
        """From a name such as h100, or h100-8 for eight."""
        cards, given = {card.name: card for card in CARDS}, name.strip().lower()
        kind, _, count = (given, "", "1") if given in cards else given.rpartition("-")
        if kind not in cards or not (count.isdecimal() and len(count) < 5 and int(count)):
            raise RingError(f"{name!r} is not a GPU type. Give one of {', '.join(cards)}, or h100-8 for eight.")
        return cls(cards[kind], int(count))

    @property
    def hosts(self) -> int:
        return -(-self.devices // _ON_A_HOST)

    @property
    def generation(self) -> Chip:
        link = min(self.card.link_bandwidth, _BETWEEN_HOSTS) if self.hosts > 1 else self.card.link_bandwidth
        return dataclasses.replace(self.card, link_bandwidth=link)

    def __str__(self) -> str:
        return self.card.name + (f"-{self.devices}" if self.devices > 1 else "")


def present() -> str | None:
    """The name of a GPU that the driver knows, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.strip().partition("\n")[0] or None
