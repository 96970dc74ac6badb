"""A PDF's lines of text, with where and how each is set, and without its running heads and page numbers."""

import collections
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ring_jax.corpus.readers.pages.pdf_words import Glyphs, Word

MARKER = re.compile(r"(?:(?P<bullet>[•◦▪‣●○■∙·*–\-\uf0b7\uf0a7])|\d{1,2}[.)]) +(?=\S)")
_NUMBER = re.compile(r"\d{1,6}")
_PAGE_NUMBER = re.compile(r"\W*(?:page\s*)?(?:\d+|[ivx]+)(?:\s*(?:of|/)\s*\d+)?\W*", re.I)
_CELL_GAP, _MARGIN_GAP = 1.5, 1.8  # In font sizes.
_EDGE_LINES = 3
_TITLE_SIZE = 1.4  # Times that of the body.


class Line(NamedTuple):
    page: int
    cells: list[str]
    """Its text, cut at wide gaps."""
    lefts: list[float]
    words: list[Word]
    right: float
    baseline: float
    """From the bottom of the page."""
    size: float
    is_code: bool

    @property
    def text(self) -> str:
        return " ".join(self.cells)

    @classmethod
    def of(cls, page: int, words: Sequence[Word]) -> "Line":
        typical, cells = max(words, key=lambda word: len(word.text)), [[words[0]]]
        for before, word in itertools.pairwise(words):
            if word.left - before.right > _CELL_GAP * typical.size:
                cells.append([])
            cells[-1].append(word)
        texts, lefts = [" ".join(word.text for word in cell) for cell in cells], [cell[0].left for cell in cells]
        is_code = all(word.is_code for word in words)
        return cls(page, texts, lefts, [*words], words[-1].right, typical.baseline, round(typical.size, 1), is_code)

    def cell(self, number: int) -> "Line":
        start, end = [*self.lefts, math.inf][number : number + 2]
        return self.of(self.page, [word for word in self.words if start <= word.left < end] or self.words)


def lines_of(page: Any, number: int, forms: Any = None) -> list[Line]:
    """PDFium also ends a line after a superscript. A field's value joins the line that it stands on."""
    glyphs, lines = Glyphs(page), list[list[Word]]()
    for words in glyphs.lines():
        last, first = lines[-1][-1] if lines else None, words[0]
        if (
            last
            and abs(last.baseline - first.baseline) < last.size / 4
            and -last.size < first.left - last.right < last.size
        ):
            lines[-1] += words
        else:
            lines.append(words)
    for field in glyphs.fields(forms):
        own = min(lines, key=lambda line: abs(line[0].baseline - field.baseline), default=None)
        if own is None or abs(own[0].baseline - field.baseline) > field.size / 2:
            lines.append([field._replace(size=own[0].size if own else field.size)])
        else:
            own.insert(
                sum(word.left < field.left for word in own), field._replace(size=own[0].size, baseline=own[0].baseline)
            )
    return [Line.of(number, words) for words in lines]


def without_furniture(pages: Sequence[Sequence[Line]], body_size: float) -> list[Line]:
    """Furniture stands apart at the top or bottom, at a height where most pages say the same or count themselves."""
    at_height, apart = collections.Counter[int](), collections.defaultdict(list)
    for lines in pages:
        at_height.update({round(line.baseline) for line in lines})
        for line in _margins(lines):
            apart[round(line.baseline)].append(line)
    furniture: set[int] = set()
    for height, lines in apart.items():
        said = collections.Counter(reading for line in lines for reading in _readings(line, body_size))
        repeats = [line for line in lines if any(said[reading] > 1 for reading in _readings(line, body_size))]
        if 2 * len({line.page for line in repeats}) > at_height[height] and not _vary(lines):
            largest = max(line.size for line in repeats)
            if len(repeats) < len(lines) or len({line.text for line in repeats}) > 1:
                largest = min(largest, _TITLE_SIZE * body_size)  # Several slides may have one title.
            furniture.update(id(line) for line in lines if line.size <= largest)
        furniture.update(id(line) for line in lines if _is_page_number(line))
    every = [*itertools.chain(*pages)]
    return [line for line in every if id(line) not in furniture] or every


def _vary(lines: Sequence[Line]) -> bool:
    """Whether they give one thing different values, as "Fare: 8" and "Fare: 15" do, and not by counting the pages."""
    kinds = collections.defaultdict(list)
    for line in lines:
        label, colon, _ = line.text.partition(": ")
        kinds[label if colon else _NUMBER.sub("#", line.text)].append(line)
    return any(
        not set.intersection(*(_readings(line, line.size) for line in own)) and not all(map(_is_page_number, own))
        for own in kinds.values()
    )


def _margins(lines: Sequence[Line]) -> list[Line]:
    """The few lines at either end that a wide gap parts from the rest."""
    found: dict[int, Line] = {}
    downwards = sorted(lines, key=lambda line: -line.baseline)
    for ordered in (downwards, downwards[::-1]):
        if _are_rows(ordered[:3]):
            continue
        for count, (line, inner) in enumerate(itertools.pairwise(ordered[: _EDGE_LINES + 1]), 1):
            if abs(line.baseline - inner.baseline) > _MARGIN_GAP * line.size:
                found |= {id(one): one for one in ordered[:count]}
                break
    return [*found.values()]


def _are_rows(lines: Sequence[Line]) -> bool:
    """A table's rows may stand as far apart as a running head does, and its header may open every page."""
    if len(lines) < 3 or len({len(line.cells) for line in lines}) > 1 or len(lines[0].cells) < 2:
        return False
    outer, inner = (abs(one.baseline - other.baseline) for one, other in itertools.pairwise(lines))
    return outer < 1.3 * inner


def _readings(line: Line, body_size: float) -> set[object]:
    """Its text; and the same with one number counted from the page's own, unless it is a heading or a sentence."""
    text = line.text
    numbers = _NUMBER.finditer(text) if line.size <= 1.1 * body_size and not text.endswith(".") else ()
    return {text, *((text[: one.start()], int(one[0]) - line.page, text[one.end() :]) for one in numbers)}


def _is_page_number(line: Line) -> bool:
    number = _NUMBER.search(line.text)
    return bool(_PAGE_NUMBER.fullmatch(line.text)) and (not number or int(number[0]) <= line.page)
