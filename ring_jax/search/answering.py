"""From a question to an answer with its evidence, by wide search or in the paper's single pass."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from ring_jax.corpus import markup
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.decode.prefill import chunked
from ring_jax.decode.sampler import generate
from ring_jax.errors import require
from ring_jax.search.choice import choose, relevance
from ring_jax.search.library import Library
from ring_jax.search.reading import Request
from ring_jax.search.recall import Memory, Recollection

MAX_QUESTION_TOKENS = 2048
DECLINED = "I recall no passage that answers this."


@dataclasses.dataclass(frozen=True)
class Search:
    """How a run answers. These settings can change at any time, with no training."""

    single_pass: bool = False
    """The paper's way: one greedy response that recalls and answers."""
    hold_route: bool = True
    """Once a single pass has written the lead-in, it stays with the Knowledge Experts, whatever the routers say."""
    width: int = 16
    """How many openings a wide search keeps."""
    threshold: float = 0.3
    """A wide search starts when the model gives the lead-in at least this probability."""
    decline: bool = False
    """Gives no answer unless a recollection is both verified and relevant, and so none to a general request."""
    min_relevance: float = 0.4
    drop_unrelated: bool = True
    """A wide search finds nothing if no recollection shares a content word with the question."""
    later_wins: float = 0.8
    """A later corpus's passage is preferred if it holds this share of the question's words that the best one holds."""
    copy_bonus: float = 3.0
    """In reading, what the logits of the passage's key sentence gain. At 0 the base model reads unaided."""
    max_answer_tokens: int = 48
    max_general_tokens: int = 256
    """The limit for a response that needs no search."""

    def __post_init__(self) -> None:
        for name in ("width", "max_answer_tokens", "max_general_tokens"):
            require(getattr(self, name) >= 1, f"Search.{name} must be at least 1.")
        require(0 <= self.copy_bonus < math.inf, "Search.copy_bonus must be a number from 0 up.")
        for name in ("threshold", "min_relevance", "later_wins"):
            require(0 <= getattr(self, name) <= 1, f"Search.{name} must be between 0 and 1.")


@dataclasses.dataclass(frozen=True)
class Evidence:
    title: str
    content: str


@dataclasses.dataclass(frozen=True)
class Answer:
    question: str
    answer: str = ""
    evidence: Evidence | None = None
    verified: bool = False
    """The evidence is, to the letter, a unit of the corpus. That does not make it relevant, or the answer right."""
    source: str | None = None
    """The id of the verified evidence's document, after "NAME:" unless its corpus is the one named main."""
    searched: bool = False
    declined: bool = False
    well_formed: bool = False
    """A whole unit was recalled, and an answer followed."""
    expert: int = dataclasses.field(default=0, compare=False, repr=False)
    """The Knowledge Expert that recited the evidence. After a single pass, the first of its corpus's, or 0."""


Watch = Callable[[Answer], None]


def answer_all(
    memory: Memory | Library, questions: Sequence[str], search: Search, watch: Watch | None = None
) -> list[Answer]:
    """Answers in input order. Given one question, `watch` is shown its answer as it grows."""
    require(not isinstance(questions, str), "Give the questions as a list, or use `ask` for one.")
    assert watch is None or len(questions) == 1
    prompts = [checked_prompt(memory.chat, question) for question in questions]
    if not prompts:
        return []
    if search.single_pass:
        if isinstance(memory, Library):
            answers = _best_of_single_passes(memory, questions, search)
            if watch:  # Nothing is settled until every expert has answered.
                watch(answers[0])
            return answers
        pairs = list(zip(questions, prompts, strict=True))
        return [answer for some in chunked(pairs, memory.batch) for answer in _single_pass(memory, some, search, watch)]

    answers = search_all(memory, questions, search)
    if watch and answers[0].searched:
        watch(answers[0])
    for searched, limit in ((True, search.max_answer_tokens), (False, search.max_general_tokens)):
        waiting = [i for i, answer in enumerate(answers) if answer.searched == searched and not answer.declined]
        read = _read(memory, [answers[i] for i in waiting], limit, search.copy_bonus, watch)
        for i, answer in zip(waiting, read, strict=True):
            answers[i] = answer
    return answers


def search_all(memory: Memory | Library, questions: Sequence[str], search: Search) -> list[Answer]:
    """The evidence that a wide search gives each question. Nothing has been read yet."""
    prompts = [checked_prompt(memory.chat, question) for question in questions]
    answers = [_unsearched(question, "", search) for question in questions]
    wanted = [i for i, p in enumerate(memory.search_probabilities(prompts)) if p >= search.threshold]
    for i, recollections in zip(wanted, memory.recall([prompts[i] for i in wanted], search.width), strict=True):
        related = not search.drop_unrelated or any(relevance(questions[i], found.unit) for found in recollections)
        answers[i] = _with_evidence(questions[i], recollections if related else [], search)
    return answers


def checked_prompt(chat: Chat, question: str) -> list[int]:
    require(isinstance(question, str), f"A question must be a string, not {question!r:.40}.")
    require(question.strip(), "The question is empty.")
    require(question.encode(errors="replace").decode() == question, "The question is not valid UTF-8. Retype it.")
    prompt = chat.prompt(question[: 32 * MAX_QUESTION_TOKENS])
    require(
        len(prompt) <= MAX_QUESTION_TOKENS and len(question) <= 32 * MAX_QUESTION_TOKENS,
        f"The question {question[:40]!r}... is over the limit of {MAX_QUESTION_TOKENS} tokens. Shorten it.",
    )
    return prompt


def _unsearched(question: str, response: str, search: Search) -> Answer:
    return Answer(question, DECLINED, declined=True) if search.decline else Answer(question, response)


def _with_evidence(question: str, recollections: Sequence[Recollection], search: Search) -> Answer:
    if search.decline:
        recollections = [
            found
            for found in recollections
            if found.source is not None and relevance(question, found.unit) >= search.min_relevance
        ]
    best = choose(question, recollections, search.later_wins)
    if best is None:
        return Answer(question, DECLINED if search.decline else "", searched=True, declined=search.decline)
    evidence = Evidence(best.unit.title, best.unit.content)
    verified = best.source is not None
    return Answer(question, "", evidence, verified, best.source, True, well_formed=best.complete, expert=best.expert)


def _read(
    memory: Memory | Library, answers: list[Answer], limit: int, copy_bonus: float, watch: Watch | None
) -> list[Answer]:
    def filled(texts: Sequence[str]) -> list[Answer]:
        return [
            dataclasses.replace(answer, answer=text, well_formed=answer.well_formed and bool(text))
            for answer, text in zip(answers, texts, strict=True)
        ]

    passages = [Unit(a.evidence.title, a.evidence.content) if a.evidence else None for a in answers]
    requests = [Request(a.question, passage, copy_bonus) for a, passage in zip(answers, passages, strict=True)]
    return filled(memory.respond(requests, limit, (lambda texts: watch(*filled(texts))) if watch else None))


def _best_of_single_passes(library: Library, questions: Sequence[str], search: Search) -> list[Answer]:
    def best(answers: Sequence[Answer]) -> Answer:
        by_recollection = {}
        for answer, before in zip(answers, library.experts_before, strict=True):
            if answer.evidence:
                unit = Unit(answer.evidence.title, answer.evidence.content)
                found = Recollection(unit, answer.source, 0.0, True, before + 1, library.catalog.find(unit)[1])
                by_recollection[found] = dataclasses.replace(answer, expert=found.expert)
        chosen = choose(answers[0].question, [*by_recollection], search.later_wins)
        return by_recollection[chosen] if chosen else answers[0]

    return [*map(best, zip(*(answer_all(memory, questions, search) for memory in library.memories), strict=True))]


def _single_pass(
    memory: Memory, pairs: Sequence[tuple[str, list[int]]], search: Search, watch: Watch | None
) -> list[Answer]:
    chat = memory.chat

    def read(question: str, tokens: list[int]) -> Answer:
        response = markup.parse(chat.decode(tokens))
        if not response.searched:
            return _unsearched(question, chat.decode(tokens[: search.max_general_tokens]).strip(), search)
        found = []
        if unit := response.evidence:
            found = [Recollection(unit, memory.catalog.source(unit), 0.0, response.well_formed)]
        answer = _with_evidence(question, found, search)
        text = chat.decode(chat.encode(response.answer)[: search.max_answer_tokens])
        return answer if answer.declined else dataclasses.replace(answer, answer=text)

    def show(outputs: list[list[int]]) -> None:
        for (question, _), tokens in zip(pairs, outputs, strict=True):
            answer = read(question, tokens)
            # Until the block opens, the lead-in would pass for a general response.
            opening = f"{markup.LEAD_IN} {markup.RETRIEVAL_START}".startswith(answer.answer) and not answer.searched
            if watch and not opening:
                watch(answer)

    limit = memory.shape.longest_response(search.max_answer_tokens)
    prompts = [prompt for _, prompt in pairs]
    # With declining on, nothing is shown until the evidence has been checked.
    outputs = generate(
        memory.model,
        prompts,
        limit,
        chat.stop_ids,
        hold_after=chat.encode(markup.LEAD_IN) if search.hold_route else (),
        watch=show if watch and not search.decline else None,
    )
    return [read(question, tokens) for (question, _), tokens in zip(pairs, outputs, strict=True)]
