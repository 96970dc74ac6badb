"""What planning needs to know of any accelerator. It imports no JAX."""

import dataclasses

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """Sizes and rates are for one JAX device, and the rates are its maker's."""

    name: str
    device_kinds: tuple[str, ...]
    _: dataclasses.KW_ONLY
    memory: int
    """The bytes that a program may use."""
    flops: float
    """A second, in bfloat16."""
    memory_bandwidth: float
    link_bandwidth: float
    """Bytes a second that it can receive from its neighbours: on a TPU, over two of its links."""
