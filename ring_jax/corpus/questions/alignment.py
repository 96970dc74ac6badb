"""Finding the unit that answers each of a user's questions."""

import bisect
import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

from ring_jax.corpus.records import Question, Triple, Unit
from ring_jax.corpus.text.units import sentence_around, sentence_spans

NO_QUESTION = "empty"
NO_ANSWER = "no answer"
UNKNOWN_DOCUMENT = "unknown document"
NOT_FOUND = "not found"
AMBIGUOUS = "ambiguous"

# Scripts that put no spaces between words (Thai, kana, Han): each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_QUOTES = str.maketrans(dict.fromkeys('"‘’‚‛“”„‟‹›«»「」『』＂＇ʼ´`', "'"))
_SEVERAL = -1
_FEW_PHRASES = 32
_OPENING_WORDS = 5

Fold = Callable[[str], str]


def align(
    questions: Iterable[Question],
    units: Sequence[Unit],
    units_of: Callable[[str], Sequence[int] | None],
) -> tuple[list[Triple], collections.Counter[str]]:
    """The questions that exactly one unit answers, in their own order, and how many were dropped for each reason.

    `units_of` gives the indices of a named document's units, or None for an unknown name. Each named document is
    read once, and the whole corpus once for all the questions that name none; and again for answers that no one unit
    holds.
    """
    results, dropped = align_each(questions, units, units_of)
    return [*results.values()], dropped


def align_each(
    questions: Iterable[Question],
    units: Sequence[Unit],
    units_of: Callable[[str], Sequence[int] | None],
) -> tuple[dict[int, Triple], collections.Counter[str]]:
    """The same, by each question's place among `questions`."""
    fold = _folded
    dropped: collections.Counter[str] = collections.Counter()
    by_document: dict[str | None, dict[int, Question]] = collections.defaultdict(dict)
    for position, question in enumerate(questions):
        if question.question and question.answers:
            by_document[question.document][position] = question
        else:
            dropped[NO_ANSWER if question.question else NO_QUESTION] += 1

    results: dict[int, Triple | str] = {}
    for document, asked in by_document.items():
        if document is None:
            indices = None
        elif (indices := units_of(document)) is None:
            dropped[UNKNOWN_DOCUMENT] += len(asked)
            continue
        clues = {
            at: [[_phrase(fold(text)) for text in tier] for tier in _clues(one, fold)] for at, one in asked.items()
        }
        phrases = {phrase for tiers in clues.values() for tier in tiers for phrase in tier if phrase}
        homes = _locate(phrases, ((index, fold(unit.content)) for index, unit in _scope(units, indices)))
        results |= {at: _choose(question, clues[at], homes, units, fold) for at, question in asked.items()}
        if lost := {at: clues[at][-1] for at in asked if results[at] == NOT_FOUND}:
            starts = _starts(
                {phrase for answers in lost.values() for phrase in answers if phrase}, _scope(units, indices)
            )
            results |= {at: _where_it_starts(asked[at], answers, starts, units) for at, answers in lost.items()}
    dropped.update(result for result in results.values() if isinstance(result, str))
    return {at: result for at, result in sorted(results.items()) if isinstance(result, Triple)}, dropped


def _scope(units: Sequence[Unit], indices: Sequence[int] | None) -> Iterable[tuple[int, Unit]]:
    return enumerate(units) if indices is None else ((index, units[index]) for index in indices)


def _folded(text: str) -> str:
    """With accents composed, and one kind of quotation mark."""
    return unicodedata.normalize("NFC", text).translate(_QUOTES)


def _as_written(content: str, start: int, end: int, fold: Fold) -> tuple[int, int]:
    """From a span of the folded content to one of the content."""
    if len(fold(content)) == len(content):
        return start, end
    first, last = (
        bisect.bisect(range(len(content) + 1), at, key=lambda n: len(fold(content[:n]))) for at in (start, end)
    )
    return first - 1, last - 1


def _clues(question: Question, fold: Fold) -> list[list[str]]:
    """What to look for, surest first. A reference may straddle two units, so its sentences are tried next."""
    reference = question.reference or ""
    sentences = [reference[start:end] for start, end in sentence_spans(reference)]
    with_answer = [sentence for sentence in sentences if len(sentences) > 1 and _answer_in(sentence, question, fold)]
    return [[reference], with_answer, list(question.answers)]


def _choose(
    question: Question, tiers: list[list[str]], homes: dict[str, int], units: Sequence[Unit], fold: Fold
) -> Triple | str:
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
        start, end = _as_written(content, *_span(phrase, fold(content)), fold)
        if tier is tiers[-1]:
            reference = sentence_around(content, start, end)
        elif tier is tiers[0] and question.reference and question.reference in content:
            reference = question.reference
        else:
            reference = content[start:end]
        return Triple(
            question.question, _answer_in(reference, question, fold) or question.answers[0], reference, index, "user"
        )
    return NOT_FOUND


def _answer_in(text: str, question: Question, fold: Fold) -> str | None:
    """The first of the answers that it holds, with the text's own quotation marks and accents."""
    for answer in question.answers:
        if answer.casefold() in text.casefold():
            return answer
        if (start := fold(text).find(fold(answer))) >= 0:
            return text[slice(*_as_written(text, start, start + len(fold(answer)), fold))]
    return None


def _phrase(text: str) -> str:
    """Whole words without case or spacing, so that "war" matches "War" and not "Warsaw"."""
    return " ".join(_WORD.findall(text)).casefold()


def _span(phrase: str, content: str) -> tuple[int, int]:
    """Where a phrase that is known to occur in `content` first does."""
    words, folded = list(_WORD.finditer(content)), f" {_phrase(content)} "
    first = folded.count(" ", 0, folded.index(f" {phrase} "))
    return words[first].start(), words[first + phrase.count(" ")].end()


def _locate(phrases: set[str], contents: Iterable[tuple[int, str]]) -> dict[str, int]:
    """For each phrase that occurs, the index of its one unit, or `_SEVERAL`."""
    find = _search_for(phrases)
    homes: dict[str, int] = {}
    for index, content in contents:
        for phrase in find(content):
            homes[phrase] = index if homes.get(phrase, index) == index else _SEVERAL
    return homes


def _starts(phrases: set[str], units: Iterable[tuple[int, Unit]]) -> dict[str, set[tuple[int, int]]]:
    """For each phrase that runs over a document's units, the unit where it starts and how many words it has there."""
    find, starts = _search_for(phrases), collections.defaultdict(set)
    for _, group in itertools.groupby(units, lambda numbered: numbered[1].source):
        contents = {index: _folded(unit.content) for index, unit in group}
        if found := set(find(" ".join(contents.values()))):
            words = [f" {_phrase(content)}" for content in contents.values()]
            joined, ends = "".join(words) + " ", [*itertools.accumulate(map(len, words))]
            for phrase in found:
                for start in (joined.index(f" {phrase} "), joined.rindex(f" {phrase} ")):
                    at = bisect.bisect(ends, start)
                    starts[phrase].add(([*contents][at], joined.count(" ", start, ends[at])))
    return starts


def _where_it_starts(
    question: Question, answers: list[str], starts: dict[str, set[tuple[int, int]]], units: Sequence[Unit]
) -> Triple | str:
    """The answer is cut to what the unit holds, so that the model is not taught to say more than its evidence."""
    lengths = dict(sorted(start for phrase in answers for start in starts.get(phrase, ())))
    if len(lengths) != 1:
        return AMBIGUOUS if lengths else NOT_FOUND
    [(index, length)] = lengths.items()
    content = units[index].content
    start, end = _as_written(
        content, [*_WORD.finditer(_folded(content))][-length].start(), len(_folded(content)), _folded
    )
    return Triple(question.question, content[start:end], sentence_around(content, start, end), index, "user")


def _search_for(phrases: set[str]) -> Callable[[str], Iterable[str]]:
    return _scan_for(phrases) if len(phrases) <= _FEW_PHRASES else _index_of(phrases)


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
