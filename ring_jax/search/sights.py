"""From passages and questions, as text, to what the reader sees of them."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from ring_jax.console import counted
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.quotes import splits_word, whole
from ring_jax.data.chat import Chat
from ring_jax.data.lessons import Candidate
from ring_jax.decode.watching import Seen, Tree, watch
from ring_jax.model.decoder import Decoder
from ring_jax.model.reader import Finding, Sight
from ring_jax.search.records import Lead

_FIRST_ASKED, _LAST_ASKED = 16, 48
"""Of a long request, the tokens that are read. Its question usually comes last."""
LONGEST_BRANCH = _FIRST_ASKED + _LAST_ASKED + 16
_SHORTEST_PADDING = 160
_NOTHING = Unit("", "", "(nothing)")

Pair = tuple[Unit, str]
"""A passage and a question."""


@dataclasses.dataclass(frozen=True)
class Page:
    """A passage as the base model is shown it. Places are characters of its content."""

    content: str
    tokens: list[int]
    starts: np.ndarray
    ends: np.ndarray
    opens: np.ndarray
    closes: np.ndarray
    words: np.ndarray

    @classmethod
    def of(cls, chat: Chat, unit: Unit) -> Self:
        heading, text = f"{unit.title}. ", unit.content
        tokens, offsets = chat.encode_with_offsets(f"{heading}{text}\nQuestion:")
        tokens, offsets = chat.start + tokens, [(0, 0)] * len(chat.start) + offsets
        starts, ends = (np.array(offsets) - len(heading)).clip(0, len(text)).T
        pieces = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        starts += [len(piece) - len(piece.lstrip()) for piece in pieces]
        inked, shared = starts < ends, starts[1:] < ends[:-1]  # Tokens can share a character's bytes.
        opens = inked & ~np.r_[False, shared] & [not splits_word(text, at) for at in starts]
        closes = inked & ~np.r_[shared, False] & [not splits_word(text, at) for at in ends]
        words = opens & [any(map(str.isalnum, piece)) for piece in pieces]
        return cls(text, tokens, starts, ends, opens, closes, words)

    def around(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and last token of the shortest quotation that holds these characters."""
        firsts, lasts = (
            np.flatnonzero(self.opens & (self.starts <= start)),
            np.flatnonzero(self.closes & (self.ends >= end)),
        )
        return (int(firsts[-1]), int(lasts[0])) if len(firsts) and len(lasts) else None

    def quotation(self, first: int, last: int) -> tuple[int, int]:
        return whole(self.content, int(self.starts[first]), int(self.ends[last]))


def asked_tokens(chat: Chat, question: str) -> list[int]:
    tokens = chat.encode(f" {' '.join(question.split())}")
    del tokens[_FIRST_ASKED:-_LAST_ASKED]
    return tokens


def sights(model: Decoder, chat: Chat, pairs: Iterable[Pair]) -> dict[Pair, tuple[Page, Sight]]:
    """Each question is also run with no passage, to see how much likelier a passage makes it."""
    groups: dict[str | None, dict[Unit, dict[str, None]]] = {}
    for unit, question in pairs:
        group = groups.setdefault(question if model.execution.steady else None, {_NOTHING: {}})
        group[_NOTHING][question] = group.setdefault(unit, {})[question] = None
    order = [(unit, one) for group in groups.values() for unit, own in group.items() for one in own]
    pages, closing = {unit: Page.of(chat, unit) for unit in dict(order)}, chat.encode("\nAnswer:")
    asked = {one: asked_tokens(chat, one) for unit, one in order if unit is _NOTHING}

    def tree(unit: Unit, questions: Iterable[str]) -> Tree:
        *trunk, fork = pages[unit].tokens  # A branch needs a token to predict its question's first one from.
        return Tree(trunk, [[fork, *asked[one], *closing * (unit is not _NOTHING)] for one in questions])

    seen = watch(model, *([*itertools.starmap(tree, group.items())] for group in groups.values()))
    unaided, found = {}, {}
    for (unit, one), its in zip(counted(order, "reading", "passages"), seen, strict=True):
        if unit is _NOTHING:
            unaided[one] = its.log_probs
        else:
            found[unit, one] = pages[unit], _sight(pages[unit], its, unaided[one])
    return found


def _sight(page: Page, seen: Seen, unaided: np.ndarray) -> Sight:
    gain = np.float32(np.sum(seen.log_probs[: len(unaided)] - unaided))
    marks = page.opens[:-1], page.closes[:-1], page.words[:-1]
    real = np.ones(len(seen.states), bool)
    arrays: Any = seen.looks, seen.states, seen.next_up, real, *marks, seen.query, gain
    return Sight(*arrays)


def padded_length(tokens: int) -> int:
    return _SHORTEST_PADDING << ((tokens - 1) // _SHORTEST_PADDING).bit_length()


def stacked(some: Sequence[Sight | None], length: int) -> Sight:
    """`None` stands for a blank one. The first must not be."""

    def stack(name: str) -> Any:
        first = getattr(some[0], name)
        by_token = name not in ("query", "gain")
        padded = np.zeros((len(some), *((length, *first.shape[1:]) if by_token else first.shape)), first.dtype)
        for row, one in enumerate(some):
            if one is not None:
                padded[(row, slice(len(one.real))) if by_token else row] = getattr(one, name)
        return padded

    return Sight(*(stack(field.name) for field in dataclasses.fields(Sight)))


def findings(found: Sequence[Lead | Candidate | None]) -> Finding:
    rows = [(0.0, 0.0, False) if one is None else (one.score, one.share, one.opens) for one in found]
    scores, shares, opens = np.array(rows, np.float32).T
    return Finding(scores, shares, opens > 0)
