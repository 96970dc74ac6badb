"""A reader answers questions, given the passages that were found for them.

Methods often find the same passage, so the base model's work is kept. A question that is watched may be being
timed, and is always answered afresh.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ring_jax.answering.generation import Request, ShowTexts, respond, write
from ring_jax.answering.library import Library
from ring_jax.answering.read import said
from ring_jax.answering.readers import Case
from ring_jax.answering.records import Answer, Evidence, Query, Watch
from ring_jax.asking import answer_all, begun
from ring_jax.comparison.parts.indexes import Hit, Hits, passage_text
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import fingerprint_array, unit_fingerprint
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat
from ring_jax.data.directory import unit_tokens
from ring_jax.data.responses import Context
from ring_jax.decode.prefill import chunked
from ring_jax.decode.recital import RecitalBatch
from ring_jax.decode.slots import generate_all
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing
from ring_jax.recipes.protocol import Recipe
from ring_jax.settings.answering import Search

_CASES_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Trace:
    """A response, with the model and the prompt that wrote it."""

    model: Decoder
    prompt: list[int]
    response: list[int]
    routing: Routing = Routing.BASIC
    route: int = NO_ROUTE
    address: np.ndarray | None = None
    """Applies from the prompt's last token on."""


class Reader(Protocol):
    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]: ...

    def trace(self, answer: Answer, hits: Hits) -> Trace: ...


def joined(hits: Hits) -> Unit | None:
    """Several passages as one, so that one passage gives the very prompt that RING reads its evidence in."""
    if not hits:
        return None
    first, *rest = (hit.unit for hit in hits)
    return Unit(first.title, "\n\n".join([first.content, *map(passage_text, rest)]))


def answered(question: str, text: str, hits: Hits) -> Answer:
    if not hits:
        return Answer(question, text)
    titles, contents = zip(*((hit.unit.title, hit.unit.content) for hit in hits), strict=True)
    evidence = Evidence(" | ".join(dict.fromkeys(titles)), "\n\n".join(contents))
    return Answer(question, text, evidence, True, max(hits, key=lambda hit: hit.score).unit.source)


def in_batches(
    read: Callable[[list[str], list[Hits], ShowTexts | None], list[str]],
    questions: Sequence[str],
    found: Sequence[Hits],
    size: int,
    watch: Watch | None,
) -> list[Answer]:
    """Questions whose passages are of like length share a batch."""
    order = sorted(range(len(questions)), key=lambda i: sum(len(hit.unit.content) for hit in found[i]))
    show = (lambda texts: watch(answered(questions[0], texts[0], found[0]))) if watch else None
    texts: dict[int, str] = {}
    for some in chunked(order, size):
        texts.update(zip(some, read([questions[i] for i in some], [found[i] for i in some], show), strict=True))
    return [answered(questions[i], texts[i], found[i]) for i in range(len(questions))]


@dataclasses.dataclass(frozen=True, eq=False)
class Prompted:
    """The passages go in the prompt."""

    model: Decoder
    chat: Chat
    batch: int
    limit: int
    copy_bonus: float
    _written: dict[Request, list[int]] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def request(self, question: str, hits: Hits) -> Request:
        return Request(question, joined(hits), self.copy_bonus) if hits else Request(question)

    def texts(self, questions: Sequence[str], found: Sequence[Hits], show: ShowTexts | None = None) -> list[str]:
        """As one batch, with a row for each question."""
        requests = [*map(self.request, questions, found)]
        return [text for text, _ in respond(self.model, self.chat, requests, self.limit, show)]

    def outputs(self, requests: Sequence[Request], *, afresh: bool = False) -> list[list[int]]:
        """`afresh`, or a lone request, is answered in the least time, and any others with the least work."""
        model, chat, written = self.model, self.chat, {} if afresh else self._written
        # Requests of like length are decoded together, and those of one passage follow each other.
        new = sorted({*requests} - written.keys(), key=lambda one: (len(one.text) - len(one.question), one.text))
        if afresh or len(requests) == 1 or chat.template.stop_texts:  # Slots stop only at a token.
            outputs = [tokens for some in chunked(new, self.batch) for tokens in write(model, chat, some, self.limit)]
        else:
            prompts, bonuses = [one.prompt(chat) for one in new], [one.bonuses(chat) for one in new]
            outputs = generate_all(model, chat.stop_ids, prompts, bonuses, self.limit, self.batch)
        written.update(zip(new, outputs, strict=True))
        return [written[request] for request in requests]

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        if watch:
            return in_batches(self.texts, questions, found, self.batch, watch)
        texts = (self.chat.reply(tokens) for tokens in self.outputs([*map(self.request, questions, found)]))
        return [*map(answered, questions, texts, found)]

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        prompt = self.chat.prompt(self.request(answer.question, hits).text)
        return Trace(self.model, prompt, self.chat.encode(answer.answer))


class _Sharing(Library):
    """The same library, with its base model's work done by `prompted`, which does none twice."""

    def __init__(self, library: Library, prompted: Prompted) -> None:
        vars(self).update(vars(library))
        self._library, self._prompted = library, prompted

    @property
    def model(self) -> Decoder:
        return self._library.model

    def respond(self, requests: Sequence[Request], max_tokens: int, watch: ShowTexts | None = None) -> list[str]:
        assert max_tokens == self._prompted.limit and not watch
        return [self.chat.reply(tokens) for tokens in self._prompted.outputs(requests)]


@dataclasses.dataclass(frozen=True, eq=False)
class Quoting:
    """The run's own reader answers from the passages. It never abstains."""

    library: Library
    search: Search
    prompted: Prompted

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        texts, search = dict[int, str](), dataclasses.replace(self.search, threshold=0)
        for some in chunked([i for i, hits in enumerate(found) if hits], _CASES_AT_ONCE):
            cases = [Case(Context(tuple(hit.unit for hit in found[i])), questions[i]) for i in some]
            responses = self.library.reader.judge(cases).write(range(len(cases)), search)
            texts |= {i: said(self.library, a, b, search)[0] for i, a, b in zip(some, cases, responses, strict=True)}
        return [answered(questions[i], texts.get(i, ""), found[i]) for i in range(len(questions))]

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        return self.prompted.trace(answer, hits)


@dataclasses.dataclass(frozen=True, eq=False)
class Recalling:
    """RING. Passages that it is given are read together with the one that it recalls."""

    library: Library
    search: Search
    prompted: Prompted
    recipe: Recipe
    _recalled: dict[str, Answer] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        given = [i for i, hits in enumerate(found) if hits]
        alone = [i for i, hits in enumerate(found) if not hits]
        library = self._library(afresh=bool(watch))
        own = (
            answer_all(self.recipe, library, [Query(questions[i]) for i in alone], self.search, watch) if alone else []
        )
        answers = dict(zip(alone, own, strict=True))
        if not watch:
            self._recalled.update((answer.question, answer) for answer in own)
        if given:
            asked = [questions[i] for i in given]
            both = self._with_recalled(asked, [found[i] for i in given], afresh=bool(watch))
            for i, hits, answer in zip(given, both, self.prompted.read(asked, both, watch), strict=True):
                answers[i] = answered(answer.question, answer.answer, [hit for hit in hits if hit.unit.source])
        return [answers[i] for i in range(len(questions))]

    def _library(self, *, afresh: bool) -> Library:
        return self.library if afresh else _Sharing(self.library, self.prompted)

    def _with_recalled(self, questions: Sequence[str], found: Sequence[Hits], *, afresh: bool = False) -> list[Hits]:
        """A recollection that is not verified has no source. It is read, but is no evidence."""
        recalled, recall = {} if afresh else self._recalled, answer_all if self.search.single_pass else begun
        if new := [question for question in dict.fromkeys(questions) if question not in recalled]:
            recalled.update(
                zip(
                    new, recall(self.recipe, self._library(afresh=afresh), [*map(Query, new)], self.search), strict=True
                )
            )
        both: list[Hits] = []
        for answer, hits in zip(map(recalled.__getitem__, questions), found, strict=True):
            own, given = answer.evidence, [Evidence(hit.unit.title, hit.unit.content) for hit in hits]
            both.append(
                [Hit(Unit(own.title, own.content, answer.source or "")), *hits] if own and own not in given else hits
            )
        return both

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        """The base model reads, so what RING injected shows only in the recital."""
        if hits or not answer.evidence:
            return self.prompted.trace(answer, self._with_recalled([answer.question], [hits])[0] if hits else [])
        (memory, before), chat = self.library.memory_of(answer.expert), self.library.chat
        unit = Unit(answer.evidence.title, answer.evidence.content)
        if memory.address_table is not None and memory.directory is not None:  # The first piece stands for the unit.
            rows = np.flatnonzero(memory.directory.fingerprints == fingerprint_array([unit_fingerprint(unit)]))
            pieces = [memory.directory.starts[rows[0] if len(rows) else 0]]
            cues = RecitalBatch.of(memory.address_table, memory.directory, pieces, memory.model.arch.vocab)
            tokens, route = unit_tokens(chat, unit)[: cues.lengths[0]], int(cues.routes[0, -1])
            return Trace(memory.model, cues.prompts[0].tolist(), tokens, Routing.RECITE, route, cues.addresses[0])
        block = chat.encode(markup.retrieval_block(unit))
        return Trace(memory.model, chat.opening + block[:1], block[1:], Routing.RECITE, answer.expert - before)
