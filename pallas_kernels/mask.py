"""The Dual Causal Attention mask: one rule, used by the kernels and by the reference."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Bool, Int

PADDING = 0


class Tokens(NamedTuple):
    """All that the mask knows about a query or a key."""

    position: Int[Array, "..."]
    segment: Int[Array, "..."]
    is_context: Bool[Array, "..."]


@dataclasses.dataclass(frozen=True)
class MaskRule:
    """The static half of the mask; `dual_causal_attention` describes the fields."""

    sealed: bool
    shared_prefix: int

    def visible(self, query: Tokens, key: Tokens) -> Bool[Array, "..."]:
        """Whether each query sees each key. The two sides broadcast against each other."""
        causal = key.position <= query.position
        looks_back = causal & (key.is_context | ~query.is_context) if self.sealed else causal
        looks_ahead = key.is_context & ~query.is_context
        visible = (query.segment == key.segment) & (looks_back | looks_ahead)
        if self.shared_prefix:
            visible |= causal & (key.position < self.shared_prefix) & (key.segment != PADDING)
        return visible & (query.segment != PADDING)
