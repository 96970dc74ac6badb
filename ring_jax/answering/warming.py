"""Compiles the programs that a steady model's search runs, so that a question seldom waits for one."""

from ring_jax.answering.addresses import ByAddress
from ring_jax.answering.find import QUERY_LENGTHS
from ring_jax.answering.library import Library
from ring_jax.answering.readers import FEW_LENGTHS, FEWEST_CASES, Case
from ring_jax.answering.records import Query
from ring_jax.corpus.records import Unit
from ring_jax.data.responses import Context
from ring_jax.settings.answering import Search

_PASSAGE_TOKENS = 40, 72, 104, 136
"""Passages are packed, so their sum gives the shape. Rarer sums are left, since each one delays the start."""


def warm(library: Library, search: Search) -> None:
    way = ByAddress(library)
    for words in (1, QUERY_LENGTHS[0]):
        way.find([Query(" ".join(map(str, range(words))))], search)
    way.compile_recitals()
    for length in (1, FEW_LENGTHS[0]):
        library.reader.judge([Case(Context((Unit("a", "a"),)), " a" * length)]).write([0], search)
    for tokens in _PASSAGE_TOKENS:
        texts = (" a" * (tokens // len(library.chat.encode(" a"))) + "." * number for number in range(FEWEST_CASES))
        library.reader.judge([Case(Context((Unit("a", text),)), "a") for text in texts])
