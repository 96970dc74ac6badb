"""Compiles every program that a steady model's search can run, so that no question waits for one."""

from ring_jax.corpus.records import Unit
from ring_jax.data.finding import MOST_WORDS
from ring_jax.decode.watching import Tree, row_lengths, watch
from ring_jax.search import quoting
from ring_jax.search.answering import passages
from ring_jax.search.by_address import ByAddress
from ring_jax.search.library import Library
from ring_jax.search.records import Lead
from ring_jax.search.settings import Search
from ring_jax.search.sights import LONGEST_BRANCH, padded_length, sights


def warm(library: Library, search: Search, warmed: Library | None = None) -> None:
    """What it has in common with one that has been `warmed` is skipped.

    A search by openings has too many shapes for this, so it gets only those of one short question.
    """
    if library.memories[0].index is None:
        passages(library, ["What is this about?"], search, 1)
        return
    way, model, longest = ByAddress(library), library.base, library.shape.longest_block
    for words in (1, MOST_WORDS):
        way.find([" ".join(map(str, range(words)))], search)
    way.compile_recitals()
    if warmed and _sizes(warmed) == _sizes(library):
        return
    for length in row_lengths(model, longest + LONGEST_BRANCH):
        next(watch(model, [Tree([0] * (length - 2), [[0, 0]])]))
    if library.reader is not None:
        [(_, sight)] = sights(model, library.chat, [(Unit("a", "a"), "a")]).values()
        for length in {*map(padded_length, range(1, longest + 1))}:
            quoting.opinions(library, [(sight, Lead(1, 0, 0.0))], length, search)


def _sizes(library: Library) -> tuple[object, ...]:
    model, longest = library.base, library.shape.longest_block
    return model.experts, row_lengths(model, longest + LONGEST_BRANCH), padded_length(longest), library.reader is None
