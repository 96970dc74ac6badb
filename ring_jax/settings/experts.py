"""The shape of the Knowledge Experts."""

import dataclasses
from typing import TYPE_CHECKING

from ring_jax.errors import require

if TYPE_CHECKING:
    from ring_jax.model.config import Architecture

PAPER_LAYER_SHARE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Experts:
    """How the base model becomes a Mixture-of-Memory Experts."""

    count: int = 1
    """Knowledge Experts in each layer. The default recipe takes more if its corpus needs them."""
    layer_share: float | None = None
    """The share of layers, counted from the top, that have experts. Left alone, it follows the recipe."""
    routed: bool = True
    """False sends every token to the Knowledge Expert: a dense model, for comparison."""
    gated: bool = True
    """Whether they have routers and search gates. The recipe sets it, whatever is bound."""

    def __post_init__(self) -> None:
        require(self.count >= 1, "Experts.count must be at least 1.")
        require(
            self.layer_share is None or 0 < self.layer_share <= 1, "Experts.layer_share must be above 0 and at most 1."
        )
        require(self.routed or self.count == 1, "Experts.routed = False needs Experts.count = 1.")

    def layers(self, architecture: "Architecture") -> range:
        count = max(1, round((self.layer_share or PAPER_LAYER_SHARE) * architecture.layers))
        return range(architecture.layers - count, architecture.layers)
