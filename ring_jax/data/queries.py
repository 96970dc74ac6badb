"""A conversation as the query encoder reads it: word by word, each tagged with the turn that it is from."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.words import terms
from ring_jax.data.chat import Chat
from ring_jax.model.query_encoder import QueryTokens
from ring_jax.parallel.sharding import batch_shards, put_rows, round_up

LONGEST_QUERY = 256
_MOST_WORDS = 256


class Role(enum.IntEnum):
    ASKED = 0
    EARLIER = 1
    """The question before."""
    OLDER = 2
    REPLY = 3
    """The answer to the question before."""
    RECALLED = 4
    """A passage from an earlier hop."""


_ROOM = {Role.ASKED: 96, Role.EARLIER: 28, Role.OLDER: 20, Role.REPLY: 20, Role.RECALLED: LONGEST_QUERY}


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    role: Role
    terms: tuple[str, ...]
    tokens: tuple[int, ...] = ()
    """It has none if there was no room for it."""
    repeated: bool = False


def words_of(
    chat: Chat, question: str, earlier: Sequence[str] = (), reply: str = "", recalled: Sequence[Unit] = ()
) -> list[Word]:
    """In the order in which they are read. `earlier` has the questions before, the oldest first."""
    texts = {
        Role.ASKED: question,
        Role.EARLIER: " ".join(earlier[-1:]),
        Role.OLDER: " ".join(reversed(earlier[-3:-1])),
        Role.REPLY: reply,
        Role.RECALLED: " ".join(f"{unit.title} {unit.content}" for unit in recalled),
    }
    split = {role: text.split()[:_MOST_WORDS] for role, text in texts.items()}
    is_shouted = question.isupper()
    found = {role: [_terms(word.lower() if is_shouted else word) for word in own] for role, own in split.items()}
    words, left = list[Word](), LONGEST_QUERY - 1
    for role, own in split.items():
        elsewhere = {term for other in found if other is not role for some in found[other] for term in some}
        room = min(_ROOM[role], left)
        for text, its in zip(own, found[role], strict=True):
            tokens = _tokens(chat, text)[:room]
            room, left = room - len(tokens), left - len(tokens)
            if tokens or role is Role.ASKED:
                words.append(Word(text, role, its, tokens, not elsewhere.isdisjoint(its)))
    return sorted(
        words, key=lambda word: (Role.OLDER, Role.EARLIER, Role.REPLY, Role.ASKED, Role.RECALLED).index(word.role)
    )


@functools.lru_cache(maxsize=2**16)
def _terms(word: str) -> tuple[str, ...]:
    return tuple(terms(word, shouted=False))


@functools.lru_cache(maxsize=2**16)
def _tokens(chat: Chat, word: str) -> tuple[int, ...]:
    return tuple(chat.encode(f" {word[: 8 * LONGEST_QUERY]}"))


def length_of(words: Sequence[Word]) -> int:
    return 1 + sum(len(word.tokens) for word in words)


def packed(
    chat: Chat, queries: Sequence[Sequence[Word]], rows: int, length: int, mesh: Mesh
) -> tuple[QueryTokens, list[np.ndarray | None]]:
    """Also, for each query that fits, where each of its words ends, counted through all the rows."""
    table, used, ends = (
        np.zeros((4, round_up(rows, batch_shards(mesh)), length), np.int32),
        np.zeros(rows, int),
        list[np.ndarray | None](),
    )
    for number, words in enumerate(queries, 1):
        size, row = length_of(words), int(used.argmin())
        if (start := int(used[row])) + size > length:
            ends.append(None)
            continue
        tokens = [chat.opening[0], *(token for word in words for token in word.tokens)]
        tags = [0, *(2 * word.role + word.repeated for word in words for _ in word.tokens)]
        table[:, row, start : start + size] = np.broadcast_arrays(tokens, tags, np.arange(size), number)
        ends.append(row * length + start + np.cumsum([len(word.tokens) for word in words], dtype=int))
        used[row] += size
    arrays: Any = [put_rows(array, mesh) for array in table]
    return QueryTokens(*arrays), ends
