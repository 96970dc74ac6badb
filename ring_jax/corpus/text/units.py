"""Documents to memory units."""

import itertools
import re
from collections.abc import Callable, Sequence

import sentencex

from ring_jax.corpus.records import Document, Unit
from ring_jax.corpus.text.quotes import code_blocks
from ring_jax.errors import require

Measure = Callable[[list[str]], list[int]]
Span = tuple[int, int]

# sentencex takes quadratic time on a long paragraph that is not ASCII, so it sees this many characters at once.
_WINDOW = 4096
_PIECE, _UNITS_AT_ONCE, _MOST_CHARACTERS_IN_A_TOKEN = 1 << 18, 4096, 32
_PAUSE = re.compile(r"[,;:]\s|[，、；：]|\n")
_LINE = re.compile(r"\S.*")
_SPACE = re.compile(r"\s+")


def count_characters(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


def measure_all(texts: Sequence[str], measure: Measure) -> int:
    """A tokenizer takes hundreds of bytes for each character that it holds, so a long text goes in pieces."""
    pieces = [text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)]
    return int(sum(measure(pieces[: len(texts)])) + sum(sum(measure([piece])) for piece in pieces[len(texts) :]))


def _lengths(units: Sequence[Unit], max_length: int, measure: Measure) -> list[int]:
    """A unit that is far too long is not measured."""
    longest = _MOST_CHARACTERS_IN_A_TOKEN * max_length
    batches = (units[start : start + _UNITS_AT_ONCE] for start in range(0, len(units), _UNITS_AT_ONCE))
    lengths = (n for some in batches for n in measure([unit.text * (len(unit.content) <= longest) for unit in some]))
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
    whole_code: bool = True,
) -> list[list[tuple[Unit, int]]]:
    """For each document, its units in order, each with the length of its `text`, which is at most `max_length`.

    Documents come in batches because a tokenizer is far quicker on many texts at once.
    """
    spans_of, parts_of = (_spans_with_whole_code, _spans_with_whole_lines) if whole_code else (sentence_spans,) * 2
    grouped = [_group_sentences(document, spans_of(document.text), sentences_per_unit) for document in documents]
    lengths = iter(_lengths([unit for units in grouped for unit in units], max_length, measure))
    return [_fit([(unit, next(lengths)) for unit in units], max_length, measure, parts_of) for units in grouped]


def _spans_with_whole_code(text: str) -> list[Span]:
    """A fenced block counts as a part of the sentence that introduces it."""
    joined: list[Span] = []
    blocks = ((block.start, block.end) for block in code_blocks(text))
    block = next(blocks, None)
    for start, end in sentence_spans(text):
        while block and block[1] <= start:
            block = next(blocks, None)
        if joined and block and block[0] <= start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _spans_with_whole_lines(text: str) -> list[Span]:
    """The same, but a text that this leaves in one piece is cut between the lines of its code."""
    spans = _spans_with_whole_code(text)
    return [line.span() for line in _LINE.finditer(text)] if len(spans) == 1 and code_blocks(text) else spans


def _group_sentences(document: Document, spans: Sequence[Span], size: int) -> list[Unit]:
    groups = (spans[first : first + size] for first in range(0, len(spans), size))
    return [Unit(document.title, document.text[group[0][0] : group[-1][1]], document.id) for group in groups]


def _fit(
    units: list[tuple[Unit, int]], max_length: int, measure: Measure, spans_of: Callable[[str], list[Span]]
) -> list[tuple[Unit, int]]:
    """Halves the over-long units of one document until all fit."""
    if all(length <= max_length for _, length in units):
        return units
    first = units[0][0]
    title = _short_title(first.title, max_length, measure)

    def measured(contents: list[str]) -> list[tuple[Unit, int]]:
        made = [Unit(title, content, first.source) for content in contents]
        return list(zip(made, _lengths(made, max_length, measure), strict=True))

    if title != first.title:
        units = measured([unit.content for unit, _ in units])
    fitted, pending = [], units[::-1]
    while pending:
        unit, length = pending.pop()
        if length <= max_length:
            fitted.append((unit, length))
            continue
        require(
            len(unit.content) > 1,
            f"max_unit_length={max_length} leaves no room for the text of document {unit.source!r}. Raise it.",
        )
        pending += measured(_halves(unit.content, spans_of(unit.content)))[::-1]
    return fitted


def _short_title(title: str, max_length: int, measure: Measure) -> str:
    """Leaves content at least half of the room in a unit; otherwise a long title would shred its document."""
    title = title[: _MOST_CHARACTERS_IN_A_TOKEN * max_length]
    bare, titled = measure([Unit("", "").text, Unit(title, "").text])
    while title and 2 * (titled - bare) > max_length - bare:
        title = title[: len(title) * 3 // 4].rstrip()
        [titled] = measure([Unit(title, "").text])
    return title


def _halves(content: str, spans: Sequence[Span]) -> list[str]:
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
