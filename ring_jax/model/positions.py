"""What each layer makes of the tokens' positions: a rotation, and perhaps a window.

Layers are scanned, so a layer's number is traced, and it picks among arrays that were made once for the whole pass.
"""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ring_jax.model.config import Architecture
from ring_jax.model.rope import Rotation


class Window(NamedTuple):
    size: Int[Array, ""]
    ruler: Int[Array, "..."]
    """What the view measures distances with."""


class Measured(Protocol):
    """What is asked of a view."""

    @property
    def span(self) -> int:
        """No text in it has more tokens."""

    @property
    def grows(self) -> bool:
        """Whether a later pass can add to its texts."""

    def ruler(self, positions: Int[Array, "batch length"]) -> Int[Array, "..."]: ...


class Positions(NamedTuple):
    arch: Architecture
    rotations: Rotation
    local_rotations: Rotation | None
    ruler: Array | None
    """None where no window could hide anything."""
    span: int
    query_scales: Array | None

    @classmethod
    def of(cls, arch: Architecture, positions: Int[Array, "batch length"], view: Measured) -> Self:
        # Keys that are kept cannot be rotated again, so a cache goes by the length that its texts can reach.
        given = positions, arch.head_dim, view.span if view.grows else None
        local = arch.local_rope.rotation(*given) if arch.local_rope else None
        ruler = view.ruler(positions) if arch.window and arch.window < view.span else None
        return cls(arch, arch.rope.rotation(*given), local, ruler, view.span, arch.rope.query_scales(positions))

    def rotation(self, layer: Array) -> Rotation:
        cos, sin = self.rotations
        others = (self.arch.local_layers, self.local_rotations), (self.arch.unrotated_layers, (1.0, 0.0))
        for layers, other in others:
            if layers and other:
                among = _among(layer, layers)
                cos, sin = jnp.where(among, other[0], cos), jnp.where(among, other[1], sin)
        return cos, sin

    def window(self, layer: Array) -> Window | None:
        if self.ruler is None or self.arch.window is None:
            return None
        return Window(jnp.where(_among(layer, self.arch.local_layers), self.arch.window, self.span), self.ruler)


def _among(layer: Array, layers: tuple[int, ...]) -> Bool[Array, ""]:
    return jnp.any(layer == np.array(layers))
