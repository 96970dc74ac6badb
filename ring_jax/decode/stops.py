"""Says, on the device, when a row has written a given text, however its tokens spell it."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

States = Int[Array, "*rows ending"]
"""For each ending, how many of its characters a row has just written; and then how many tokens have followed it."""


class Endings(struct.PyTreeNode):
    """A row ends some number of tokens after any of a few texts. Each text is an automaton over the vocabulary."""

    transitions: Int[Array | np.ndarray, "ending state vocab"]
    lengths: Int[Array | np.ndarray, " ending"]
    after: Int[Array | np.ndarray, " ending"]

    @classmethod
    def of(cls, spellings: Sequence[str], tokens_after: dict[str, int]) -> Self:
        """`spellings` has the text of each token."""
        lengths = np.array([*map(len, tokens_after)], np.int32)
        table = np.zeros((len(lengths), lengths.max(initial=1), len(spellings)), np.int8)
        for rows, text in zip(table, tokens_after, strict=True):
            for token, spelling in enumerate(spellings):
                if spelling in text or text[0] in spelling or text[-1] in spelling:  # Any other leads back to 0.
                    rows[: len(text), token] = [_matched(text, text[:n] + spelling) for n in range(len(text))]
        return cls(table, lengths, np.array([*tokens_after.values()], np.int32))

    def start(self, *rows: int) -> States:
        return jnp.zeros((*rows, len(self.lengths)), jnp.int32)

    def step(self, states: States, tokens: Int[Array, "*rows"]) -> States:
        moved = jnp.asarray(self.transitions)[jnp.arange(len(self.lengths)), states, tokens[..., None]]
        return jnp.where(states >= self.lengths, states + 1, moved)

    def reached(self, states: States) -> Bool[Array, "*rows"]:
        return jnp.any(states >= self.lengths + self.after, axis=-1)


def _matched(text: str, written: str) -> int:
    if text in written:
        return len(text)
    return next(n for n in reversed(range(len(text))) if written.endswith(text[:n]))
