"""Searches a memory that has no addresses: a beam search spells out units' openings, and each is recited to its end."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence

import numpy as np

from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.paper.choice import ranked, unsearched, with_evidence
from ring_jax.answering.recite import distinct, verified
from ring_jax.answering.records import Answer, Candidate, Passage, Query, Watch
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat
from ring_jax.decode.beams import find_openings
from ring_jax.decode.likelihood import log_likelihoods
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import Rules, generate
from ring_jax.decode.stops import Endings
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.settings.answering import Search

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
    """The retrieval block that each opening candidates to, in the expert of this memory that is given with it."""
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

    def find(self, questions: Sequence[str], search: Search) -> list[list[Candidate]]:
        library, width = self._library, search.width or WIDTH
        prompts, candidates = [*map(library.chat.prompt, questions)], [list[Candidate]() for _ in questions]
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
                    candidates[i] += [
                        Candidate(before + beam.expert, beam.tokens, beam.search_log_prob) for beam in plausible
                    ]
        return candidates

    def recited(self, found: Sequence[Sequence[Candidate]]) -> list[list[Candidate]]:
        """Garbled ones are kept, unless they may be copies of a unit that was taken out."""
        library, done = self._library, dict[Candidate, Candidate]()
        new = dict.fromkeys(one for own in found for one in own)
        for memory, before in zip(library.memories, library.experts_before, strict=True):
            some = [one for one in new if library.memory_of(one.expert)[0] is memory]
            texts = continued(memory, [(one.cue, one.expert - before) for one in some if isinstance(one.cue, tuple)])
            for one, text in zip(some, texts, strict=True):
                if unit := markup.parse(text).evidence:
                    done[one] = verified(library, dataclasses.replace(one, complete=markup.RETRIEVAL_END in text), unit)
        kept = {one for one, recital in done.items() if recital.verified or not library.catalog.withholds}
        return [
            distinct([dataclasses.replace(done[one], score=one.score) for one in own if one in kept]) for own in found
        ]


def answers(library: Library, queries: Sequence[Query], search: Search, watch: Watch | None = None) -> list[Answer]:
    """Each with the evidence that is picked for it, and for the base model to write."""
    way, questions = ByOpening(library), [query.question for query in queries]
    found = way.find(questions, search)
    return [
        with_evidence(question, candidates, search) if any_found else unsearched(question, "", search)
        for question, any_found, candidates in zip(questions, found, way.recited(found), strict=True)
    ]


def passages(library: Library, queries: Sequence[Query], search: Search, top: int) -> list[list[Passage]]:
    way, questions = ByOpening(library), [query.question for query in queries]
    recited = way.recited(way.find(questions, search.for_passages(top)))
    return [[*map(Passage.of, ranked(*pair, search)[:top])] for pair in zip(questions, recited, strict=True)]
