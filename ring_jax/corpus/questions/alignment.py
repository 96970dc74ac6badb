"""Finding the unit that answers each of a user's questions."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from ring_jax.corpus.records import Question, Triple, Unit
from ring_jax.corpus.text.units import sentence_around, sentence_spans

NO_ANSWER = "no answer"
UNKNOWN_DOCUMENT = "unknown document"
NOT_FOUND = "not found"
AMBIGUOUS = "ambiguous"

# Scripts that put no spaces between words (Thai, kana, Han): each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_SEVERAL = -1
_FEW_PHRASES = 32
_OPENING_WORDS = 5


def align(
    questions: Iterable[Question], units: Sequence[Unit], units_of: Callable[[str], Sequence[int] | None]
) -> tuple[list[Triple], collections.Counter[str]]:
    """The questions that exactly one unit answers, in their own order, and how many were dropped for each reason.

    `units_of` gives the indices of a named document's units, or None for an unknown name. Each named document is
    read once, and the whole corpus once for all the questions that name none.
    """
    dropped: collections.Counter[str] = collections.Counter()
    by_document = collections.defaultdict(list)
    for position, question in enumerate(questions):
        if question.answers:
            by_document[question.document].append((position, question))
        else:
            dropped[NO_ANSWER] += 1

    aligned = {}
    for document, asked in by_document.items():
        scope: Iterable[tuple[int, Unit]]
        if document is None:
            scope = enumerate(units)
        elif (indices := units_of(document)) is not None:
            scope = ((index, units[index]) for index in indices)
        else:
            dropped[UNKNOWN_DOCUMENT] += len(asked)
            continue
        clues = [[[_phrase(text) for text in tier] for tier in _clues(question)] for _, question in asked]
        homes = _locate({phrase for tiers in clues for tier in tiers for phrase in tier if phrase}, scope)
        for (position, question), tiers in zip(asked, clues, strict=True):
            result = _choose(question, tiers, homes, units)
            if isinstance(result, Triple):
                aligned[position] = result
            else:
                dropped[result] += 1
    return [aligned[position] for position in sorted(aligned)], dropped


def _clues(question: Question) -> list[list[str]]:
    """What to look for, surest first. A reference may straddle two units, so its sentences are tried next."""
    reference = question.reference or ""
    sentences = [reference[start:end] for start, end in sentence_spans(reference)]
    with_answer = [sentence for sentence in sentences if len(sentences) > 1 and _answer_in(sentence, question)]
    return [[reference], with_answer, list(question.answers)]


def _choose(question: Question, tiers: list[list[str]], homes: dict[str, int], units: Sequence[Unit]) -> Triple | str:
    """A triple, or the reason why there is none."""
    for tier in tiers:
        found = [phrase for phrase in tier if phrase in homes]
        if not found:
            continue
        unique = {homes[phrase]: phrase for phrase in reversed(found) if homes[phrase] != _SEVERAL}
        if len(unique) != 1:
            return AMBIGUOUS
        [(index, phrase)] = unique.items()
        content = units[index].content
        if tier is tiers[-1]:
            reference = sentence_around(content, *_span(phrase, content))
        elif tier is tiers[0] and question.reference and question.reference in content:
            reference = question.reference
        else:
            reference = content[slice(*_span(phrase, content))]
        return Triple(
            question.question, _answer_in(reference, question) or question.answers[0], reference, index, "user"
        )
    return NOT_FOUND


def _answer_in(text: str, question: Question) -> str | None:
    folded = text.casefold()
    return next((answer for answer in question.answers if answer.casefold() in folded), None)


def _phrase(text: str) -> str:
    """Whole words without case or spacing, so that "war" matches "War" and not "Warsaw"."""
    return " ".join(_WORD.findall(text)).casefold()


def _span(phrase: str, content: str) -> tuple[int, int]:
    """Where a phrase that is known to occur in `content` first does."""
    words, folded = list(_WORD.finditer(content)), f" {_phrase(content)} "
    first = folded.count(" ", 0, folded.index(f" {phrase} "))
    return words[first].start(), words[first + phrase.count(" ")].end()


def _locate(phrases: set[str], units: Iterable[tuple[int, Unit]]) -> dict[str, int]:
    """For each phrase that occurs, the index of its one unit, or `_SEVERAL`."""
    find = _scan_for(phrases) if len(phrases) <= _FEW_PHRASES else _index_of(phrases)
    homes: dict[str, int] = {}
    for index, unit in units:
        for phrase in find(unit.content):
            homes[phrase] = index if homes.get(phrase, index) == index else _SEVERAL
    return homes


def _scan_for(phrases: set[str]) -> Callable[[str], Iterable[str]]:
    """A search for a few phrases, which rules most texts out before it pays to split them into words."""
    words = {phrase: phrase.split(" ") for phrase in phrases}

    def find(text: str) -> list[str]:
        folded = text.casefold()
        likely = [phrase for phrase in phrases if all(word in folded for word in words[phrase])]
        spaced = f" {_phrase(text)} " if likely else ""
        return [phrase for phrase in likely if f" {phrase} " in spaced]

    return find


def _index_of(phrases: set[str]) -> Callable[[str], Iterable[str]]:
    """A search whose time does not grow with the number of phrases."""
    sizes = collections.defaultdict(set)  # From a phrase's opening words to how many words it may have.
    for phrase in phrases:
        words = phrase.split(" ")
        sizes[tuple(words[:_OPENING_WORDS])].add(len(words))
    widths = {len(opening) for opening in sizes}

    def find(text: str) -> Iterator[str]:
        words = _phrase(text).split(" ")
        for width in widths:
            for start, opening in enumerate(zip(*(words[shift:] for shift in range(width)), strict=False)):
                for size in sizes.get(opening, ()):
                    if (candidate := " ".join(words[start : start + size])) in phrases:
                        yield candidate

    return find
