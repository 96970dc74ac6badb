"""Compiles the programs that a steady model's search runs, so that no question waits for one."""

from ring_jax.answering.addresses import ByAddress
from ring_jax.answering.find import QUERY_LENGTHS
from ring_jax.answering.library import Library
from ring_jax.answering.readers import Case
from ring_jax.answering.records import Query
from ring_jax.corpus.records import Unit
from ring_jax.data.responses import Context
from ring_jax.settings.answering import Search


def warm(library: Library, search: Search) -> None:
    way = ByAddress(library)
    for words in (1, QUERY_LENGTHS[0]):
        way.find([Query(" ".join(map(str, range(words))))], search)
    way.compile_recitals()
    library.reader.judge([Case(Context((Unit("a", "a"),)), "a")]).write([0], search)
