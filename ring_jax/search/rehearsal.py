"""Has a memory write out its own units, so that nothing needs the files of an earlier corpus."""

import collections
import itertools
from collections.abc import Iterator

from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import generate
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.search.recall import Memory

# An opening costs a tenth of a recital, so many are drawn before any is recited.
_DRAWS_PER_UNIT, _LEAST_DRAWS = 3, 48


def rehearse(memory: Memory, count: int, seed: int) -> list[Unit]:
    """Up to `count` verified units. Openings are sampled with no question, so a large memory gives a fair sample."""
    wanted, drawn = min(count, memory.shape.units), _openings(memory, seed)
    tried: set[tuple[tuple[int, ...], int]] = set()
    units: dict[Unit, None] = {}
    while True:
        before = len(units)
        draws = collections.Counter(itertools.islice(drawn, max(_DRAWS_PER_UNIT * wanted, _LEAST_DRAWS)))
        # A slip of the sampler seldom comes twice, so the commonest go first.
        for some in chunked([opening for opening, _ in draws.most_common() if opening not in tried], memory.batch):
            recited = (markup.parse(text).evidence for text in memory.recite(some))
            units |= dict.fromkeys(unit for unit in recited if unit and memory.catalog.source(unit) is not None)
            if len(units) >= wanted:
                return [*units][:wanted]
        if len(units) == before:
            return [*units]
        tried.update(draws)


def _openings(memory: Memory, seed: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Without end, each with its expert."""
    chat, start = memory.chat, memory.block_start
    turns = itertools.cycle(range(1, 1 + memory.model.experts.count))
    for draw in itertools.count(seed):
        experts = list(itertools.islice(turns, memory.batch))
        sampled = generate(
            memory.model,
            [chat.opening + start] * len(experts),
            memory.shape.longest_opening - len(start),
            chat.stop_ids,
            routing=Routing.RECITE,
            routes=[[NO_ROUTE] * len(chat.opening) + [expert] for expert in experts],
            temperature=1.0,
            seed=draw,
        )
        for tokens, expert in zip(sampled, experts, strict=True):
            prefixes = (tuple(tokens[:end]) for end in range(1, len(tokens)))
            yield next(filter(memory.names_a_unit, prefixes), tuple(tokens)), expert
