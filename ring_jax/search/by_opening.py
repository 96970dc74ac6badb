"""Searches a memory that has no addresses: a beam search spells out units' openings, and each is recited to its end."""

import functools
import math
import os
from collections.abc import Sequence

import numpy as np

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat
from ring_jax.decode.beams import find_openings
from ring_jax.decode.likelihood import log_likelihoods
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import Rules, generate
from ring_jax.decode.stops import Endings
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.search.choice import merits_by_words
from ring_jax.search.library import Library
from ring_jax.search.memory import Memory
from ring_jax.search.records import Glimpse, Lead, Recollection
from ring_jax.search.settings import Search

WIDTH = 16
# A real opening's memory log-probability is about -log(units). One this many nats lower is not worth reciting.
_IMPLAUSIBLE = 5.0


def block_start(chat: Chat) -> list[int]:
    """The tokens that every retrieval block starts with."""
    blocks = [chat.encode(markup.retrieval_block(Unit(title, ""))) for title in ("", "a", "(")]
    return list(os.path.commonprefix(blocks))  # noqa: RUF071


@functools.lru_cache(maxsize=8)
def _endings(chat: Chat, vocab: int, content_tokens: int | None) -> Endings:
    within = {} if content_tokens is None else {markup.CONTENT_START: content_tokens}
    return Endings.of(chat.spellings(vocab), {markup.RETRIEVAL_END: 0, **within})


def opening_endings(memory: Memory) -> Endings:
    """An opening has named a unit once it is far enough into its content."""
    return _endings(memory.chat, memory.model.arch.vocab, memory.shape.opening_tokens)


def continued(memory: Memory, openings: Sequence[tuple[tuple[int, ...], int]]) -> list[str]:
    """The retrieval block that each opening leads to, in the expert of this memory that is given with it."""
    chat, start, texts = memory.chat, block_start(memory.chat), []
    for some in chunked(openings, memory.batch):
        starts = [[*start, *tokens] for tokens, _ in some]
        rests = generate(
            memory.model,
            [chat.opening + tokens for tokens in starts],
            memory.shape.longest_block,
            Rules.of(chat.stop_ids, routing=Routing.RECITE, endings=_endings(chat, memory.model.arch.vocab, None)),
            routes=[[NO_ROUTE] * len(chat.opening) + [expert] for _, expert in some],
        )
        texts += [chat.decode(tokens + rest) for tokens, rest in zip(starts, rests, strict=True)]
    return texts


class ByOpening:
    """Each memory is searched apart, with the router that it was trained with."""

    def __init__(self, library: Library) -> None:
        self._library, chat = library, library.chat
        self._start = block_start(chat)
        self._lead_in = chat.encode(markup.LEAD_IN) + self._start

    def search_probabilities(self, prompts: Sequence[list[int]]) -> np.ndarray:
        """How likely the keenest memory is to start a search."""
        batches = chunked([(prompt, self._lead_in) for prompt in prompts], self._library.batch)
        each = [
            np.concatenate([log_likelihoods(one.model, some) for some in batches]) for one in self._library.memories
        ]
        return np.exp(np.max(each, axis=0))

    def find(self, questions: Sequence[str], search: Search) -> list[list[Lead]]:
        library, width = self._library, search.width or WIDTH
        prompts, leads = [*map(library.chat.prompt, questions)], [list[Lead]() for _ in questions]
        wanted = np.flatnonzero(self.search_probabilities(prompts) >= search.threshold).tolist()
        for memory, before in zip(library.memories, library.experts_before, strict=True):
            floor = -math.log(memory.shape.units) - _IMPLAUSIBLE
            for some in chunked(wanted, max(1, 4 * memory.batch // width)):
                found = find_openings(
                    memory.model,
                    [prompts[i] + self._lead_in for i in some],
                    memory.chat.opening,
                    self._start,
                    width=width,
                    steps=memory.shape.longest_opening - len(self._start),
                    endings=opening_endings(memory),
                )
                for i, beams in zip(some, found, strict=True):
                    plausible = [beam for beam in beams if beam.memory_log_prob > floor] or beams[:1]
                    leads[i] += [Lead(before + beam.expert, beam.tokens, beam.search_log_prob) for beam in plausible]
        return leads

    def recite(self, leads: Sequence[Lead], glimpse: Glimpse | None = None) -> list[tuple[Unit, bool] | None]:
        library, texts = self._library, dict[Lead, str]()
        for memory, before in zip(library.memories, library.experts_before, strict=True):
            own = [lead for lead in leads if library.memory_of(lead.expert)[0] is memory]
            openings = [(lead.cue, lead.expert - before) for lead in own if isinstance(lead.cue, tuple)]
            texts.update(zip(own, continued(memory, openings), strict=True))
        units = (markup.parse(texts[lead]).evidence for lead in leads)
        return [
            (unit, markup.RETRIEVAL_END in texts[lead]) if unit else None
            for unit, lead in zip(units, leads, strict=True)
        ]

    def weigh(
        self, questions: Sequence[str], recalled: Sequence[Sequence[Recollection]], search: Search
    ) -> list[list[float] | None]:
        return [merits_by_words(*pair, search.whole_words) for pair in zip(questions, recalled, strict=True)]
