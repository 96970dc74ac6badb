"""A reader answers questions, given the passages that were found for them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from ring_jax.baselines.indexes import Hit, Hits, passage_text
from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.inference.answering import Answer, Evidence, Search, Watch, answer_all, search_all
from ring_jax.inference.library import Library, memory_of
from ring_jax.inference.prefill import chunked
from ring_jax.inference.reading import Request, ShowTexts, respond
from ring_jax.inference.recall import Memory
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import NO_ROUTE, Routing


@dataclasses.dataclass(frozen=True)
class Trace:
    """A response, with the model and the prompt that wrote it."""

    model: Decoder
    prompt: list[int]
    response: list[int]
    routing: Routing = Routing.BASIC
    route: int = NO_ROUTE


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

    def request(self, question: str, hits: Hits) -> Request:
        return Request(question, joined(hits), self.copy_bonus)

    def texts(self, questions: Sequence[str], found: Sequence[Hits], show: ShowTexts | None = None) -> list[str]:
        requests = [*map(self.request, questions, found)]
        return [text for text, _ in respond(self.model, self.chat, requests, self.limit, show)]

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        return in_batches(self.texts, questions, found, self.batch, watch)

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        prompt = self.chat.prompt(self.request(answer.question, hits).text)
        return Trace(self.model, prompt, self.chat.encode(answer.answer))


@dataclasses.dataclass(frozen=True, eq=False)
class Recalling:
    """RING. Passages that it is given are read together with the one that it recalls."""

    memory: Memory | Library
    search: Search
    prompted: Prompted

    def read(self, questions: Sequence[str], found: Sequence[Hits], watch: Watch | None = None) -> list[Answer]:
        given = [i for i, hits in enumerate(found) if hits]
        alone = [i for i, hits in enumerate(found) if not hits]
        own = answer_all(self.memory, [questions[i] for i in alone], self.search, watch) if alone else []
        answers = dict(zip(alone, own, strict=True))
        if given:
            asked = [questions[i] for i in given]
            both = self._with_recalled(asked, [found[i] for i in given])
            for i, hits, answer in zip(given, both, self.prompted.read(asked, both, watch), strict=True):
                answers[i] = answered(answer.question, answer.answer, [hit for hit in hits if hit.unit.source])
        return [answers[i] for i in range(len(questions))]

    def _with_recalled(self, questions: Sequence[str], found: Sequence[Hits]) -> list[Hits]:
        """A recollection that is not verified has no source. It is read, but is no evidence."""
        both: list[Hits] = []
        recall = answer_all if self.search.single_pass else search_all
        for answer, hits in zip(recall(self.memory, questions, self.search), found, strict=True):
            own, given = answer.evidence, [Evidence(hit.unit.title, hit.unit.content) for hit in hits]
            both.append(
                [Hit(Unit(own.title, own.content, answer.source or "")), *hits] if own and own not in given else hits
            )
        return both

    def trace(self, answer: Answer, hits: Hits) -> Trace:
        """The base model reads, so what RING injected shows only in the recital."""
        if hits or not answer.evidence:
            return self.prompted.trace(answer, self._with_recalled([answer.question], [hits])[0] if hits else [])
        (memory, before), chat = memory_of(self.memory, answer.expert), self.memory.chat
        block = chat.encode(markup.retrieval_block(Unit(answer.evidence.title, answer.evidence.content)))
        return Trace(memory.model, chat.opening + block[:1], block[1:], Routing.RECITE, answer.expert - before)
