"""The Dual Causal Attention mask: one rule, used by the kernels and by the reference."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

PADDING = 0
_FAR = 2**29  # Beyond any position, and still an int32 when doubled.


class Tokens(NamedTuple):
    """All that the mask knows about a query or a key."""

    position: Int[Array, "..."]
    """In the row."""
    segment: Int[Array, "..."]
    is_context: Bool[Array, "..."]
    text_position: Array | None = None
    """In the token's own example. Only a window asks for it."""
    window: Array | None = None
    """Each token has a copy, so that a traced window reaches a kernel as the other fields do."""

    def padded(self, length: int) -> "Tokens":
        """Rows made up to this length with padding."""
        rows = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, length - x.shape[1]))), self)
        return rows._replace(position=jnp.broadcast_to(jnp.arange(length), rows.segment.shape))


def tokens_of(
    segment_ids: Int[Array, "batch length"],
    is_context: Bool[Array, "batch length"],
    window: int | Array | None = None,
    positions: Array | None = None,
) -> Tokens:
    position = jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape)
    tokens = Tokens(position, segment_ids.astype(jnp.int32), is_context.astype(bool))
    if window is None:
        return tokens
    return tokens._replace(
        text_position=position if positions is None else positions.astype(jnp.int32),
        window=jnp.broadcast_to(jnp.asarray(window, jnp.int32).clip(0, _FAR), position.shape),
    )


@dataclasses.dataclass(frozen=True)
class MaskRule:
    """The static half of the mask; `dual_causal_attention` describes the fields."""

    sealed: bool
    shared_prefix: int

    def visible(self, query: Tokens, key: Tokens) -> Bool[Array, "..."]:
        """Whether each query sees each key. The two sides broadcast against each other.

        Each condition is folded into an integer for each token first, which leaves few operations of a tile's size.
        """

        def horizon(place: Int[Array, "..."]) -> Int[Array, "..."]:
            """The last place that a query sees. Padding sees none."""
            return jnp.where(query.segment == PADDING, -2 * _FAR, place)

        if self.sealed:
            in_view = _context_first(key) <= horizon(_context_first(query))
        else:
            # Plainly causal, except that a target also sees whatever would precede it were the context first.
            target_place = jnp.where(query.is_context, -2 * _FAR, query.position)
            in_view = (key.position <= horizon(query.position)) | (_context_first(key) <= horizon(target_place))
        visible = in_view & (query.segment == key.segment)
        if self.shared_prefix:
            shared = (key.position < self.shared_prefix) & (key.segment != PADDING)
            visible |= jnp.where(shared, key.position, _FAR) <= horizon(query.position)
        if query.window is not None:
            assert query.text_position is not None and key.text_position is not None
            visible &= key.text_position > query.text_position - query.window
            visible &= key.text_position < query.text_position + query.window
        return visible


def _context_first(tokens: Tokens) -> Int[Array, "..."]:
    """Positions that put the context before the targets. In this order the sealed mask is plainly causal."""
    return jnp.where(tokens.is_context, tokens.position - _FAR, tokens.position)
