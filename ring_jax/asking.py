"""Answers a batch of queries, in the way of the run's recipe."""

from collections.abc import Sequence

from ring_jax.answering.description import asks_for_description, description
from ring_jax.answering.generation import Request, filled
from ring_jax.answering.library import Library
from ring_jax.answering.records import Answer, Passage, Query, Watch, checked_prompt
from ring_jax.errors import require
from ring_jax.recipes.protocol import Recipe
from ring_jax.settings.answering import Search

_MOST_PASSAGES, _SURE = 100, 0.5


def answer_all(
    recipe: Recipe, library: Library, queries: Sequence[Query], search: Search, watch: Watch | None = None
) -> list[Answer]:
    """Answers in input order. Given one query, `watch` is shown its answer as it grows."""
    assert watch is None or len(queries) == 1
    answers = begun(recipe, library, queries, search, watch)
    first = answers[0] if watch else None
    show = (lambda texts: watch(filled(first, texts[0]))) if watch and first else None
    for searched in (True, False):
        waiting = [i for i, one in enumerate(answers) if one.searched == searched and is_unwritten(one, search)]
        requests = [Request.of(answers[i], search, queries[i].history) for i in waiting]
        for i, text in zip(waiting, library.respond(requests, search.most_tokens(searched), show), strict=True):
            answers[i] = filled(answers[i], text)
    return answers


def begun(
    recipe: Recipe, library: Library, queries: Sequence[Query], search: Search, watch: Watch | None = None
) -> list[Answer]:
    """The same, but an answer that the base model is to write unchecked is still empty, so that it can be streamed."""
    _check(library, queries)
    asked, watch = [*dict.fromkeys(queries)], watch if watch and not asks_for_description(queries[0].question) else None
    found = dict(zip(asked, recipe.answers(library, asked, search, watch) if asked else (), strict=True))
    answers = [_or_described(library, found[one]) for one in queries]
    if watch and (answers[0].searched or answers[0].answer):
        watch(answers[0])
    return answers


def _or_described(library: Library, answer: Answer) -> Answer:
    """A manual may well answer "How do I list the files?", though it looks like a question about the corpus."""
    if not asks_for_description(answer.question) or (answer.evidence and (answer.confidence or 0) >= _SURE):
        return answer
    return Answer(answer.question, description(library), described=True)


def is_unwritten(answer: Answer, search: Search) -> bool:
    return not (answer.answer or search.single_pass)


def passages(
    recipe: Recipe, library: Library, queries: Sequence[Query], search: Search, top: int
) -> list[list[Passage]]:
    require(isinstance(top, int) and 1 <= top <= _MOST_PASSAGES, f"--top must be from 1 to {_MOST_PASSAGES}.")
    _check(library, queries)
    return recipe.passages(library, queries, search, top) if queries else []


def _check(library: Library, queries: Sequence[Query]) -> None:
    for query in queries:
        checked_prompt(library.chat, query.question)
