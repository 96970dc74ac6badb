"""From a question to an answer with its evidence: find, recite, read, and search again if that did not answer."""

import dataclasses
from collections.abc import Sequence

from ring_jax.answering import read
from ring_jax.answering.library import Library
from ring_jax.answering.recite import recited
from ring_jax.answering.records import Answer, Candidate, Passage, Query, Watch
from ring_jax.settings.answering import Search

_LED_TO = 2
_SURE = 0.5
"""An answer that the model is less sure of than this is searched for again."""


def answers(library: Library, queries: Sequence[Query], search: Search, watch: Watch | None = None) -> list[Answer]:
    """Given one query, `watch` is shown the start of its first recital."""
    glimpse = (lambda text: watch(Answer(queries[0].question, searched=True, recalling=text))) if watch else None
    found = library.finder.find(queries, search)
    candidates = recited(library, found, search, glimpse)
    readings = read.read(library, queries, [[(one,) for one in own] for own in candidates], search)
    for _ in range(search.hops - 1):
        readings = _after_a_hop(library, readings, search)
    readings = _with_their_ends(library, readings, search)
    return [read.answer_of(library, one, search) for one in readings]


def passages(library: Library, queries: Sequence[Query], search: Search, top: int) -> list[list[Passage]]:
    """Up to `top` for each query, the best first. It always searches, and recites at least that many."""
    wide = search.for_passages(top)
    candidates = recited(library, library.finder.find(queries, wide), wide)
    readings = read.read(library, queries, [[(one,) for one in own] for own in candidates], wide, write=False)
    for _ in range(search.hops - 1):
        readings = _after_a_hop(library, readings, wide, write=False)
    return [[*map(Passage.of, one.candidates[:top])] for one in readings]


def _after_a_hop(
    library: Library, readings: Sequence[read.Reading], search: Search, write: bool = True
) -> list[read.Reading]:
    """Reads the best passages again, each time with one more: one that they lead the search to, or the next."""
    doubtful = [i for i, one in enumerate(readings) if one.picked and one.confidence < _SURE]
    before = [readings[i] for i in doubtful]
    queries = [dataclasses.replace(one.query, recalled=one.context.units) for one in before]
    led_to = library.finder.find(queries, search.for_passages(_LED_TO + search.hops)) if queries else []
    further = []
    for one, found in zip(before, led_to, strict=True):
        new = [more for more in found if more not in one.picked][:_LED_TO]
        near = library.finder.neighbours(one.picked[-1], (1,))
        further.append([one.known(more) for more in dict.fromkeys([*new, *near]) if more not in one.picked])
    options = [
        [_joined(one.picked, more) for more in own]
        for one, own in zip(before, recited(library, further, search), strict=True)
    ]
    after = read.read(library, [one.query for one in before], options, search, write=write, earlier=before)
    return [dict(zip(doubtful, after, strict=True)).get(i, one) for i, one in enumerate(readings)]


def _with_their_ends(library: Library, readings: Sequence[read.Reading], search: Search) -> list[read.Reading]:
    """A long answer that runs to the edge of its unit may go on in the next one."""
    beside = [
        [near for edge, step in one.edges for near in library.finder.neighbours(edge, (step,))] for one in readings
    ]
    widened = []
    for one, own in zip(readings, recited(library, beside, search), strict=True):
        for near in own:
            one = one.widened(_joined(one.picked, near))
        widened.append(one)
    return widened


def _joined(picked: tuple[Candidate, ...], more: Candidate) -> tuple[Candidate, ...]:
    return (more, *picked) if more.precedes(picked[0]) else (*picked, more)
