"""Lets a kernel read one layer's matrices where they lie, with no slice of the stack made for it."""

from typing import Any

from flax import struct
from jaxtyping import Array, Float, Int


class InStack(struct.PyTreeNode):
    """Stands in for stacked matrices. Inside `scan_layers` it is those of `layer`."""

    stack: Float[Array, "layer *expert inputs outputs"]
    layer: Int[Array, ""] | None = None

    def __getitem__(self, index: Any) -> Array:
        assert self.layer is not None
        return self.stack[self.layer][index]
