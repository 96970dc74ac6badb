"""From a question to an answer with its evidence."""

import dataclasses
from collections.abc import Sequence

from ring_jax.corpus.records import Unit
from ring_jax.errors import require
from ring_jax.search import quoting, single_pass
from ring_jax.search.by_address import ByAddress
from ring_jax.search.by_opening import ByOpening
from ring_jax.search.choice import decided, merits_of, ranked, unsearched
from ring_jax.search.library import Library
from ring_jax.search.reading import Request, without_prompt
from ring_jax.search.records import Answer, Glimpse, Lead, Passage, Recollection, Verdict, Watch, Way, checked_prompt
from ring_jax.search.settings import Search
from ring_jax.search.spelling import respelled

_MOST_PASSAGES, _ANY_MARGIN = 100, 1e9
_HELD = 0.4
"""A unit that has a word gets more than this share of its weight."""


def answer_all(library: Library, questions: Sequence[str], search: Search, watch: Watch | None = None) -> list[Answer]:
    """Answers in input order. Given one question, `watch` is shown its answer as it grows."""
    assert watch is None or len(questions) == 1
    if search.single_pass and library.has_single_pass:
        _check(library, questions)
        return single_pass.answer_all(library, questions, search, watch)
    glimpse = (lambda text: watch(Answer(questions[0], searched=True, recalling=text))) if watch else None
    answers = search_all(library, questions, search, glimpse)
    if watch and answers[0].searched:
        watch(answers[0])
    return _written(library, answers, search, watch)


def recall(
    library: Library, questions: Sequence[str], search: Search, glimpse: Glimpse | None = None
) -> list[dict[Recollection, Verdict] | None]:
    """Each question's recollections with their verdicts, or None if it needs no documents."""
    _check(library, questions)
    way: Way = ByOpening(library) if library.memories[0].index is None else ByAddress(library)
    recited: dict[Lead, tuple[Unit, bool] | None] = {}

    def recollections(questions: Sequence[str], glimpse: Glimpse | None) -> list[list[Recollection] | None]:
        # Decide and find.
        leads = way.find(questions, search) if questions else []
        # Recite. That does not depend on the question, so a unit that several questions reach is recited once.
        new = [*dict.fromkeys(lead for some in leads for lead in some if lead not in recited)]
        recited.update(zip(new, way.recite(new, glimpse), strict=True))
        # Verify.
        return [_verified(library, some, recited) if some else None for some in leads]

    recalled = recollections(questions, glimpse)
    if library.reader is None:  # The base model weighs them for the pick, and later reads the one that is picked.
        merits = way.weigh(questions, [found or [] for found in recalled], search)
        return [
            None if found is None or own is None else dict(zip(found, map(Verdict, own), strict=True))
            for found, own in zip(recalled, merits, strict=True)
        ]
    # Mend typing mistakes, and search again where there were any.
    meant = [
        _meant(library, way, *pair) if search.respell else pair[0] for pair in zip(questions, recalled, strict=True)
    ]
    mended = {i: meant[i] for i, question in enumerate(questions) if meant[i] != question}
    for i, found in zip(mended, recollections([*mended.values()], None), strict=True):
        recalled[i] = found
    # Read.
    cases = [(one, x.unit, x.lead) for one, found in zip(meant, recalled, strict=True) for x in found or () if x.lead]
    verdicts = iter(quoting.verdicts(library, cases, search))
    return [
        None if found is None else {one: dataclasses.replace(next(verdicts), respelled=mended.get(i)) for one in found}
        for i, found in enumerate(recalled)
    ]


def search_all(
    library: Library, questions: Sequence[str], search: Search, glimpse: Glimpse | None = None
) -> list[Answer]:
    """Each question with the evidence that is picked for it. The base model has written nothing yet."""
    search = dataclasses.replace(search, width=1) if search.single_pass else search
    return [
        unsearched(question, "", search) if verdicts is None else decided(question, verdicts, search)
        for question, verdicts in zip(questions, recall(library, questions, search, glimpse), strict=True)
    ]


def passages(library: Library, questions: Sequence[str], search: Search, top: int) -> list[list[Passage]]:
    """Up to `top` for each question, the best first. It always searches, and recites at least that many."""
    require(isinstance(top, int) and 1 <= top <= _MOST_PASSAGES, f"--top must be from 1 to {_MOST_PASSAGES}.")
    assert search.width
    margin = search.margin if top == 1 else _ANY_MARGIN
    search = dataclasses.replace(search, threshold=0, width=max(search.width, top), margin=margin)
    merits = (merits_of(verdicts or {}) for verdicts in recall(library, questions, search))
    return [
        [Passage.of(found, own[found]) for found in ranked(question, own, search.later_wins, search.whole_words)[:top]]
        for question, own in zip(questions, merits, strict=True)
    ]


def _check(library: Library, questions: Sequence[str]) -> None:
    require(not isinstance(questions, str), "Give the questions as a list, or use `ask` for one.")
    for question in questions:
        checked_prompt(library.chat, question)


def _meant(library: Library, way: Way, question: str, found: Sequence[Recollection] | None) -> str:
    def is_known(word: str) -> bool:
        return any(lead.share > _HELD for lead in way.find([word], Search(width=1))[0])

    return respelled(library.chat, question, (one.unit for one in found or ()), is_known)


def _verified(
    library: Library, leads: Sequence[Lead], recited: dict[Lead, tuple[Unit, bool] | None]
) -> list[Recollection]:
    found: dict[Unit, Recollection] = {}
    for lead in leads:
        if result := recited[lead]:
            (unit, complete), (source, edition) = result, library.catalog.find(result[0])
            found.setdefault(unit, Recollection(unit, source, lead.score, complete, lead.expert, edition, lead))
    return [*found.values()]


def _written(library: Library, answers: Sequence[Answer], search: Search, watch: Watch | None) -> list[Answer]:
    """Has the base model write the answers that are still empty."""

    def filled(answer: Answer, text: str) -> Answer:
        text = without_prompt(text) if answer.evidence else text
        return dataclasses.replace(answer, answer=text, well_formed=answer.well_formed and bool(text))

    def request(answer: Answer) -> Request:
        passage = Unit(answer.evidence.title, answer.evidence.content) if answer.evidence else None
        return Request(answer.question, passage, search.copy_bonus, search.whole_words)

    read, show = [*answers], (lambda texts: watch(filled(answers[0], texts[0]))) if watch else None
    for searched, limit in ((True, search.max_answer_tokens), (False, search.max_general_tokens)):
        waiting = [i for i, answer in enumerate(answers) if answer.searched == searched and not answer.answer]
        for i, text in zip(waiting, library.respond([request(answers[i]) for i in waiting], limit, show), strict=True):
            read[i] = filled(answers[i], text)
    return read
