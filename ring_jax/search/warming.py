"""Compiles the programs that a steady model's search runs, so that no question waits for one."""

from ring_jax.corpus.records import Unit
from ring_jax.data.responses import Context
from ring_jax.search.asking import passages
from ring_jax.search.by_address import ByAddress
from ring_jax.search.find import QUERY_LENGTHS
from ring_jax.search.library import Library
from ring_jax.search.readers import Case
from ring_jax.search.records import Query
from ring_jax.search.settings import Search


def warm(library: Library, search: Search, warmed: Library | None = None) -> None:
    """A search by openings has too many shapes for this, so it gets only those of one short question."""
    if not library.is_addressed:
        passages(library, [Query("What is this about?")], search, 1)
        return
    way = ByAddress(library)
    for words in (1, QUERY_LENGTHS[0]):
        way.find([Query(" ".join(map(str, range(words))))], search)
    way.compile_recitals()
    library.reader.judge([Case(Context((Unit("a", "a"),)), "a")]).write([0], search)
