"""The sizes, in tokens, that training and searching need to know of a corpus's retrieval blocks."""

import collections
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from ring_jax.console import counted, warn
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat
from ring_jax.data.examples import content_start

_AT_ONCE = 4096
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
        longest_head, longest_block, rest = 0, 0, counted(units, "measuring the corpus", "units")
        starts: dict[bytes, list[bytes]] = collections.defaultdict(list)
        while some := list(itertools.islice(rest, _AT_ONCE)):
            blocks = [markup.retrieval_block(unit) for unit in some]
            heads = ["".join(block.partition(markup.CONTENT_START)[:2]) for block in blocks]
            lengths = dict(zip(set(heads), chat.measure([*set(heads)]), strict=True))
            longest_head = max(longest_head, *lengths.values())
            for head, tokens in zip(heads, chat.encode_all(blocks), strict=True):
                longest_block = max(longest_block, len(tokens))
                start = tokens[content_start(chat, tokens, max(lengths[head] - _MARGIN, 0)) :][:_MOST_OPENING_TOKENS]
                starts[hashlib.blake2b(head.encode(), digest_size=8).digest()].append(np.array(start, ">u4").tobytes())
        opening = _opening_tokens(starts.values())
        return cls(len(units), opening, longest_head + opening + 1, longest_block)


def _opening_tokens(starts_by_title: Iterable[list[bytes]]) -> int:
    """Enough to tell 99% of neighbours apart. Near-copies are left out, or one pair would lengthen every search.

    Every unit counts: a sample of a large corpus would seldom hold both of two neighbours.
    """
    needs = [
        len(os.path.commonprefix(pair)) // 4 + _MARGIN  # noqa: RUF071
        for starts in starts_by_title
        for pair in itertools.pairwise(sorted(starts))
    ]
    met = [need for need in needs if need <= _MOST_OPENING_TOKENS]
    opening = max(int(np.quantile(met or [0], 0.99, method="higher")), _FEWEST_OPENING_TOKENS)
    if twins := sum(need > opening + 1 for need in needs):
        warn(
            f"About {twins:,} of the units share their title and a long opening with another, and a search will find "
            "only one of each such pair. Remove near-copies, give them different titles, or use the default recipe."
        )
    return opening
