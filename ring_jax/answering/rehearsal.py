"""Has a memory write out its own units, so that nothing needs the files of an earlier corpus."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from ring_jax.answering.addresses import ByAddress
from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.paper.beam_search import block_start, continued, opening_endings
from ring_jax.answering.records import Candidate
from ring_jax.console import counted
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import Rules, generate
from ring_jax.model.experts import NO_ROUTE, Routing

# An opening costs a tenth of a recital, so many are drawn before any is recited.
_DRAWS_PER_UNIT, _LEAST_DRAWS = 3, 48


def rehearse(memory: Memory, count: int, seed: int) -> list[Unit]:
    """Up to `count` verified units. Openings are sampled with no question, so a large memory gives a fair sample."""
    if memory.directory is not None:
        return recited(memory, np.random.default_rng(seed).permutation(len(memory.directory.lengths))[:count])
    wanted, drawn = min(count, memory.shape.units), _openings(memory, seed)
    tried: set[tuple[tuple[int, ...], int]] = set()
    units: dict[Unit, None] = {}
    while True:
        before = len(units)
        draws = collections.Counter(itertools.islice(drawn, max(_DRAWS_PER_UNIT * wanted, _LEAST_DRAWS)))
        # A slip of the sampler seldom comes twice, so the commonest go first.
        for some in chunked([opening for opening, _ in draws.most_common() if opening not in tried], memory.batch):
            written = (markup.parse(text).evidence for text in continued(memory, some))
            units |= dict.fromkeys(unit for unit in written if unit and memory.catalog.source(unit) is not None)
            if len(units) >= wanted:
                return [*units][:wanted]
        if len(units) == before:
            return [*units]
        tried.update(draws)


def recited(memory: Memory, units: np.ndarray) -> list[Unit]:
    """Those of these units of an addressed memory that come out word for word."""
    assert memory.directory is not None
    wanted = [Candidate(int(memory.directory.experts[unit]), unit) for unit in sorted(units.tolist())]
    way, batches = ByAddress(Library([memory])), counted(chunked(wanted, memory.batch), "reciting units", "batches")
    written = itertools.chain.from_iterable(map(way.recite, batches))
    return [unit for unit in written if memory.catalog.source(unit) is not None]


def _openings(memory: Memory, seed: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Without end, each with its expert."""
    chat, start = memory.chat, block_start(memory.chat)
    turns = itertools.cycle(range(1, 1 + memory.model.experts.count))
    for draw in itertools.count(seed):
        experts = list(itertools.islice(turns, memory.batch))
        sampled = generate(
            memory.model,
            [chat.opening + start] * len(experts),
            memory.shape.longest_opening - len(start),
            Rules.of(
                chat.stop_ids, routing=Routing.RECITE, endings=opening_endings(memory), temperature=1.0, seed=draw
            ),
            routes=[[NO_ROUTE] * len(chat.opening) + [expert] for expert in experts],
        )
        for tokens, expert in zip(sampled, experts, strict=True):
            yield tuple(tokens), expert
