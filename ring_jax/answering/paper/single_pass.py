"""The paper's way of answering: one greedy response that recalls a unit and then answers."""

import dataclasses
import functools
from collections.abc import Sequence

from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.paper.choice import general, ranked, unsearched, with_evidence
from ring_jax.answering.recite import verified
from ring_jax.answering.records import DECLINED, GENERAL, Answer, Candidate, Query, Watch
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import Rules, generate
from ring_jax.settings.answering import Search


def answers(library: Library, queries: Sequence[Query], search: Search, watch: Watch | None = None) -> list[Answer]:
    """Each memory is asked apart, with the router that it was trained with, and the best of their answers is kept.

    An expert learned to continue its own states, so a passage is garbled if a few of its tokens go to another.
    """
    lone, questions = len(library.memories) == 1, [query.question for query in queries]
    each = [
        [
            answer
            for some in chunked(questions, memory.batch)
            for answer in _passes(memory, some, search, watch if lone else None)
        ]
        for memory in library.memories
    ]
    return each[0] if lone else [_best(library, some, search) for some in zip(*each, strict=True)]


def _best(library: Library, answers: Sequence[Answer], search: Search) -> Answer:
    given, question = {}, answers[0].question
    for answer, before in zip(answers, library.experts_before, strict=True):
        if answer.evidence:
            unit = Unit(answer.evidence.title, answer.evidence.content)
            found = verified(library, Candidate(before + 1, ()), unit)
            given[found] = dataclasses.replace(answer, expert=found.expert)
    return given[ranked(question, [*given], search)[0]] if given else answers[0]


def _passes(memory: Memory, questions: Sequence[str], search: Search, watch: Watch | None) -> list[Answer]:
    chat, as_it_comes = memory.chat, dataclasses.replace(search, drop_unrelated=False)
    withholds = memory.catalog.withholds

    def read(question: str, tokens: list[int], finished: bool = True) -> Answer:
        response = markup.parse(chat.decode(tokens))
        if not response.searched:
            tokens = tokens[: search.max_general_tokens]
            return unsearched(
                question, chat.reply(tokens, finished=finished and not chat.left_thinking(tokens)), search
            )
        found = []
        if unit := response.evidence:
            source, location = memory.catalog.source(unit), memory.catalog.location(unit)
            found.append(Candidate(1, (), 0.0, unit, response.well_formed, source, location))
        if withholds and not any(one.source is not None for one in found):
            return Answer(question, DECLINED, searched=True, declined=True)
        answer = with_evidence(question, found, as_it_comes)
        text = chat.decode(chat.encode(response.answer)[: search.max_answer_tokens])
        return answer if answer.declined else dataclasses.replace(answer, answer=text if found else general(text))

    def show(outputs: list[list[int]]) -> None:
        for answer in map(functools.partial(read, finished=False), questions, outputs):
            # Until the block opens, the lead-in would pass for a general response.
            so_far = answer.answer.removeprefix(GENERAL)
            opening = f"{markup.LEAD_IN} {markup.RETRIEVAL_START}".startswith(so_far) and not answer.searched
            if watch and not opening:
                watch(answer)

    outputs = generate(
        memory.model,
        [*map(chat.prompt, questions)],
        memory.shape.longest_response(search.max_answer_tokens),
        Rules.of(chat.stop_ids, hold_after=chat.encode(markup.LEAD_IN) if search.hold_route else ()),
        watch=show if watch and search.unverified and not (search.decline or withholds) else None,
    )
    return [*map(read, questions, outputs)]
