"""Has a memory write out its own units, so that nothing needs the files of an earlier corpus."""

import itertools

from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.inference.recall import Memory
from ring_jax.inference.sampler import generate
from ring_jax.model.experts import NO_ROUTE, Routing

_FRUITLESS_ROUNDS = 3


def rehearse(memory: Memory, count: int, seed: int) -> list[Unit]:
    """Up to `count` verified units. Openings are sampled with no question, so a large memory gives a fair sample."""
    chat, start = memory.chat, memory.block_start
    experts = [1 + row % memory.model.experts.count for row in range(memory.batch)]
    tried: set[tuple[tuple[int, ...], int]] = set()
    units: dict[Unit, None] = {}
    fruitless, seeds = 0, itertools.count(seed)
    while len(units) < min(count, memory.shape.units) and fruitless < _FRUITLESS_ROUNDS:
        sampled = generate(
            memory.model,
            [chat.opening + start] * len(experts),
            memory.shape.longest_opening - len(start),
            chat.stop_ids,
            routing=Routing.RECITE,
            routes=[[NO_ROUTE] * len(chat.opening) + [expert] for expert in experts],
            temperature=1.0,
            seed=next(seeds),
        )
        openings = {(_opening(memory, tokens), expert) for tokens, expert in zip(sampled, experts, strict=True)}
        recited = (markup.parse(text).evidence for text in memory.recite(sorted(openings - tried)))
        found = dict.fromkeys(unit for unit in recited if unit and memory.catalog.source(unit) is not None)
        fruitless = 0 if found.keys() - units.keys() else fruitless + 1
        tried, units = tried | openings, units | found
    return [*units][:count]


def _opening(memory: Memory, tokens: list[int]) -> tuple[int, ...]:
    prefixes = (tuple(tokens[:end]) for end in range(1, len(tokens)))
    return next(filter(memory.names_a_unit, prefixes), tuple(tokens))
