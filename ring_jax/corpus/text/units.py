"""Prose to sentences, and to memory units."""

import itertools
import re
from collections.abc import Callable, Sequence

import sentencex

from ring_jax.corpus.records import Document, Unit
from ring_jax.errors import require

Measure = Callable[[list[str]], list[int]]
Span = tuple[int, int]

# sentencex takes quadratic time on a long paragraph that is not ASCII, so it sees this many characters at once.
_WINDOW = 4096
_PIECE, _UNITS_AT_ONCE, _MOST_CHARACTERS_IN_A_TOKEN = 1 << 18, 4096, 32
_PAUSE = re.compile(r"[,;:]\s|[，、；：]|\n")
_SPACE = re.compile(r"\s+")


def count_characters(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


def measure_all(texts: Sequence[str], measure: Measure) -> int:
    """A tokenizer takes hundreds of bytes for each character that it holds, so a long text goes in pieces."""
    pieces = [text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)]
    return int(sum(measure(pieces[: len(texts)])) + sum(sum(measure([piece])) for piece in pieces[len(texts) :]))


def unit_lengths(units: Sequence[Unit], max_length: int, measure: Measure) -> list[int]:
    """A unit that is far too long is not measured."""
    longest = _MOST_CHARACTERS_IN_A_TOKEN * max_length
    batches = (units[start : start + _UNITS_AT_ONCE] for start in range(0, len(units), _UNITS_AT_ONCE))
    lengths = (
        n for some in batches for n in measure([unit.text if len(unit.content) <= longest else "" for unit in some])
    )
    return [length or longest for length in lengths]


def sentence_spans(text: str) -> list[Span]:
    """The sentences of `text`, in order. Only white space lies outside them."""
    cuts = [0]
    for seen in range(0, len(text), _WINDOW):
        # The last sentence of a window may be unfinished, so the next window starts with it.
        position = max(cuts[-1], seen - _WINDOW)
        # The English rules also end a sentence at Chinese and other scripts' full stops.
        sentences = sentencex.segment("en", text[position : seen + _WINDOW])
        for sentence in sentences[:-1]:
            position = text.index(sentence, position) + len(sentence)
            cuts.append(position)
    spans = (_trimmed(text, start, end) for start, end in itertools.pairwise([*cuts, len(text)]))
    return [(start, end) for start, end in spans if start < end]


def sentence_around(text: str, start: int, end: int) -> str:
    """The sentence, or run of sentences, that holds `text[start:end]`."""
    touched = [span for span in sentence_spans(text) if span[0] < end and start < span[1]]
    return text[touched[0][0] : touched[-1][1]]


def split_documents(
    documents: Sequence[Document],
    *,
    sentences_per_unit: int,
    max_length: int,
    measure: Measure = count_characters,
) -> list[list[tuple[Unit, int]]]:
    """For each document, its units in order, each with the length of its `text`, which is at most `max_length`.

    Documents come in batches because a tokenizer is far quicker on many texts at once.
    """
    grouped = [_group_sentences(document, sentences_per_unit) for document in documents]
    lengths = iter(unit_lengths([unit for units in grouped for unit in units], max_length, measure))
    return [_fit([(unit, next(lengths)) for unit in units], max_length, measure) for units in grouped]


def _group_sentences(document: Document, size: int) -> list[Unit]:
    spans = sentence_spans(document.text)
    groups = (spans[first : first + size] for first in range(0, len(spans), size))
    return [Unit(document.title, document.text[group[0][0] : group[-1][1]], document.id) for group in groups]


def _fit(units: list[tuple[Unit, int]], max_length: int, measure: Measure) -> list[tuple[Unit, int]]:
    """Halves the over-long units of one document until all fit."""
    if all(length <= max_length for _, length in units):
        return units
    first = units[0][0]
    title = short_title(first.title, max_length, measure)

    def measured(contents: list[str]) -> list[tuple[Unit, int]]:
        made = [Unit(title, content, first.source) for content in contents]
        return list(zip(made, unit_lengths(made, max_length, measure), strict=True))

    if title != first.title:
        units = measured([unit.content for unit, _ in units])
    fitted, pending = [], units[::-1]
    while pending:
        unit, length = pending.pop()
        if length <= max_length:
            fitted.append((unit, length))
            continue
        require_room(unit.content, max_length, unit.source)
        pending += measured(halves(unit.content, sentence_spans(unit.content)))[::-1]
    return fitted


def require_room(overlong: str, max_length: int, source: str) -> None:
    require(
        len(overlong) > 1, f"max_unit_length={max_length} leaves no room for the text of document {source!r}. Raise it."
    )


def short_title(title: str, max_length: int, measure: Measure) -> str:
    """Leaves content at least half of the room in a unit; otherwise a long title would shred its document."""
    title = title[: _MOST_CHARACTERS_IN_A_TOKEN * max_length]
    bare, titled = measure([Unit("", "").text, Unit(title, "").text])
    while title and 2 * (titled - bare) > max_length - bare:
        title = title[: len(title) * 3 // 4].rstrip()
        [titled] = measure([Unit(title, "").text])
    return title


def halves(content: str, spans: Sequence[Span]) -> list[str]:
    """Cuts near the middle: between sentences if possible, else at a pause, else between words, else anywhere."""
    middle = len(content) // 2
    cuts = [start for start, _ in spans[1:]]
    for pattern in (_PAUSE, _SPACE):
        near = pattern.finditer(content, max(0, middle - _WINDOW), middle + _WINDOW)
        cuts = cuts or [match.end() for match in near if abs(match.end() - middle) <= middle // 2]
    cut = min(cuts, key=lambda cut: abs(cut - middle), default=middle)
    return [content[:cut].rstrip(), content[cut:].lstrip()]


def _trimmed(text: str, start: int, end: int) -> Span:
    piece = text[start:end]
    return end - len(piece.lstrip()), start + len(piece.rstrip())
