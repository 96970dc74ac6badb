"""From a question to an answer with its evidence."""

import dataclasses
import itertools
from collections.abc import Sequence

from ring_jax.corpus.records import Unit
from ring_jax.data.chat import History
from ring_jax.errors import require
from ring_jax.search import quoting, single_pass
from ring_jax.search.by_address import ByAddress
from ring_jax.search.by_opening import ByOpening
from ring_jax.search.choice import decided, merits_of, ranked, unsearched
from ring_jax.search.conversation import standalone
from ring_jax.search.description import asks_for_description, description
from ring_jax.search.library import Library
from ring_jax.search.reading import Request, filled
from ring_jax.search.records import Answer, Glimpse, Lead, Passage, Recollection, Verdict, Watch, Way, checked_prompt
from ring_jax.search.settings import Search
from ring_jax.search.spelling import respelled

_MOST_PASSAGES, _ANY_MARGIN = 100, 1e9
_HELD = 0.4
"""A unit that has a word gets more than this share of its weight."""


def answer_all(
    library: Library,
    questions: Sequence[str],
    search: Search,
    watch: Watch | None = None,
    histories: Sequence[History] = (),
) -> list[Answer]:
    """Answers in input order. Given one question, `watch` is shown its answer as it grows."""
    assert watch is None or len(questions) == 1
    answers = begun(library, questions, search, watch, histories)
    return _written(library, answers, search, watch, histories or [()] * len(answers))


def begun(
    library: Library,
    questions: Sequence[str],
    search: Search,
    watch: Watch | None = None,
    histories: Sequence[History] = (),
) -> list[Answer]:
    """The same, but an answer that the base model is to write is still empty."""
    _check(library, questions)
    if any(about_it := [*map(asks_for_description, questions)]):
        others = [i for i, is_about_it in enumerate(about_it) if not is_about_it]
        own, text = [histories[i] for i in others if histories], description(library)
        found = dict(zip(others, begun(library, [questions[i] for i in others], search, None, own), strict=True))
        return [found.get(i) or Answer(question, text, described=True) for i, question in enumerate(questions)]
    alone = _alone(library, questions, histories)
    if search.single_pass and library.has_single_pass:
        answers = single_pass.answer_all(library, alone, search, watch)
    else:
        glimpse = (lambda text: watch(Answer(questions[0], searched=True, recalling=text))) if watch else None
        answers = search_all(library, alone, search, glimpse, [*map(str.__ne__, alone, questions)])
        if watch and answers[0].searched:
            watch(answers[0])
    return [
        answer if answer.question == typed else dataclasses.replace(answer, question=typed, understood=answer.question)
        for typed, answer in zip(questions, answers, strict=True)
    ]


def recall(
    library: Library, questions: Sequence[str], search: Search, glimpse: Glimpse | None = None
) -> list[dict[Recollection, Verdict] | None]:
    """Each question's recollections with their verdicts, or None if it needs no documents."""
    _check(library, questions)
    way, recited = _way(library), dict[Lead, tuple[Unit, bool] | None]()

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
    library: Library,
    questions: Sequence[str],
    search: Search,
    glimpse: Glimpse | None = None,
    follow_ups: Sequence[bool] = (),
) -> list[Answer]:
    """Each question with the evidence that is picked for it. The base model has written nothing yet."""
    search = dataclasses.replace(search, width=1) if search.single_pass else search
    cases = itertools.zip_longest(questions, recall(library, questions, search, glimpse), follow_ups)
    return [
        unsearched(question, "", search) if verdicts is None else decided(question, verdicts, search, bool(follows))
        for question, verdicts, follows in cases
    ]


def passages(
    library: Library, questions: Sequence[str], search: Search, top: int, histories: Sequence[History] = ()
) -> list[list[Passage]]:
    """Up to `top` for each question, the best first. It always searches, and recites at least that many."""
    require(isinstance(top, int) and 1 <= top <= _MOST_PASSAGES, f"--top must be from 1 to {_MOST_PASSAGES}.")
    assert search.width
    questions = _alone(library, questions, histories)
    margin = search.margin if top == 1 else _ANY_MARGIN
    search = dataclasses.replace(search, threshold=0, width=max(search.width, top), margin=margin)
    merits = (merits_of(verdicts or {}) for verdicts in recall(library, questions, search))
    return [
        [Passage.of(found, own[found]) for found in ranked(question, own, search.later_wins, search.whole_words)[:top]]
        for question, own in zip(questions, merits, strict=True)
    ]


def _alone(library: Library, questions: Sequence[str], histories: Sequence[History]) -> Sequence[str]:
    return standalone(_way(library), questions, histories, library.catalog.location) if any(histories) else questions


def _way(library: Library) -> Way:
    return library.way or (ByOpening if library.memories[0].index is None else ByAddress)(library)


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
            # An address leads to its own unit alone. An opening may lead to a garbled copy of one that was taken out.
            if source is not None or isinstance(lead.cue, int) or not library.catalog.withholds:
                about = source, lead.score, complete, lead.expert, edition, lead, library.catalog.location(unit)
                found.setdefault(unit, Recollection(unit, *about))
    return [*found.values()]


def is_unwritten(library: Library, answer: Answer, search: Search) -> bool:
    return not (answer.answer or (search.single_pass and library.has_single_pass))


def _written(
    library: Library, answers: Sequence[Answer], search: Search, watch: Watch | None, histories: Sequence[History]
) -> list[Answer]:
    read, show = [*answers], (lambda texts: watch(filled(answers[0], texts[0]))) if watch else None
    for searched in (True, False):
        waiting = [
            i for i, one in enumerate(answers) if one.searched == searched and is_unwritten(library, one, search)
        ]
        requests = [Request.of(answers[i], search, histories[i]) for i in waiting]
        for i, text in zip(waiting, library.respond(requests, search.most_tokens(searched), show), strict=True):
            read[i] = filled(answers[i], text)
    return read
