"""The sizes, in tokens, that training and searching need to know of a corpus's retrieval blocks."""

import collections
import dataclasses
import itertools
import math
import os
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from ring_jax.console import warn
from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.examples import content_start

_SAMPLE = 4096
_FEWEST_OPENING_TOKENS, _MOST_OPENING_TOKENS = 4, 48
_MARGIN = 2


@dataclasses.dataclass(frozen=True)
class UnitShape:
    units: int
    opening_tokens: int
    """How far into its content a search must go before it has named one unit."""
    longest_opening: int
    longest_block: int

    def longest_response(self, answer_tokens: int) -> int:
        return self.longest_block + answer_tokens + markup.TAG_TOKENS

    @classmethod
    def covering(cls, shapes: Sequence[Self]) -> Self:
        """For a memory that holds the units of all these."""
        units, *lengths = zip(*map(dataclasses.astuple, shapes), strict=True)
        return cls(sum(units), *map(max, lengths))

    @classmethod
    def measure(cls, chat: Chat, units: Sequence[Unit]) -> Self:
        longest_head, longest_block, sample, rest = 0, 0, [], iter(units)
        one_in = math.ceil(len(units) / _SAMPLE)
        while some := list(itertools.islice(rest, _SAMPLE)):
            blocks = [markup.retrieval_block(unit) for unit in some]
            heads = {"".join(block.partition(markup.CONTENT_START)[:2]) for block in blocks}
            longest_head = max(longest_head, *chat.measure([*heads]))
            longest_block = max(longest_block, *chat.measure(blocks))
            # Sampled by how they start, so that units which start alike are kept together.
            sample += [unit for unit in some if zlib.crc32(f"{unit.title}{unit.content[:8]}".encode()) % one_in == 0]
        opening = _opening_tokens(chat, sample, one_in)
        return cls(len(units), opening, longest_head + opening + 1, longest_block)


def _opening_tokens(chat: Chat, sample: Sequence[Unit], one_in: int) -> int:
    """Enough to tell 99% of neighbours apart. Near-copies are left out, or one pair would lengthen every search."""
    by_title = collections.defaultdict(list)
    for unit in sample:
        block = chat.encode(markup.retrieval_block(unit))
        by_title[unit.title].append(block[content_start(chat, block) :])
    needs = [
        len(os.path.commonprefix(pair)) + _MARGIN  # noqa: RUF071
        for contents in by_title.values()
        for pair in itertools.pairwise(sorted(contents))
    ]
    met = [need for need in needs if need <= _MOST_OPENING_TOKENS]
    if twins := (len(needs) - len(met)) * one_in:
        warn(
            f"About {twins:,} of the units share their title and a long opening with another, and a search will find "
            "only one of each such pair. Remove near-copies, or give the documents different titles."
        )
    return max(int(np.quantile(met or [0], 0.99, method="higher")), _FEWEST_OPENING_TOKENS)
