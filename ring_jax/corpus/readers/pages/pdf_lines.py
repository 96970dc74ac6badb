"""A PDF's lines of text, with where and how each is set, and without its running heads and page numbers."""

import collections
import ctypes
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

HYPHEN = "\x02"
"""What PDFium puts for a hyphen that ends a line."""
MARKER = re.compile(r"(?:(?P<bullet>[•◦▪‣●○■∙·*–\-\uf0b7\uf0a7])|\d{1,2}[.)]) +(?=\S)")
_LINE, _WORD = re.compile(rf"[^\r\n{HYPHEN}]+{HYPHEN}?"), re.compile(r"\S+")
_FIXED_WIDTH = re.compile(rb"mono|courier|consol|cmtt|sftt|menlo|typewriter", re.I)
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
    words: list[tuple[float, str]]
    """Each with where it starts."""
    right: float
    baseline: float
    """From the bottom of the page."""
    size: float
    is_code: bool

    @property
    def text(self) -> str:
        return " ".join(self.cells)


def lines_of(page: Any, number: int) -> Iterator[Line]:
    text = page.get_textpage()
    handle, x, y, matrix = text.raw, ctypes.c_double(), ctypes.c_double(), pdfium.FS_MATRIX()
    characters = "".join(chr(min(pdfium.FPDFText_GetUnicode(handle, at), 0x10FFFF)) for at in range(text.count_chars()))

    def origin(at: int) -> tuple[float, float]:
        """Along the line and across it, however the page is turned."""
        pdfium.FPDFText_GetCharOrigin(handle, at, x, y)
        return (x.value * matrix.a + y.value * matrix.b) / scale, (y.value * matrix.a - x.value * matrix.b) / scale

    def is_code(at: int) -> bool:
        name = ctypes.create_string_buffer(128)
        pdfium.FPDFText_GetFontInfo(handle, at, name, len(name), None)
        return _FIXED_WIDTH.search(name.value) is not None

    for line in _LINE.finditer(characters):
        if not (words := [*_WORD.finditer(characters, *line.span())]):
            continue
        typical = max(words, key=lambda word: len(word[0])).start()
        pdfium.FPDFText_GetMatrix(handle, typical, matrix)
        scale = math.hypot(matrix.a, matrix.b) or 1
        size, right = pdfium.FPDFText_GetFontSize(handle, typical) * scale or 1, -math.inf
        cells: list[list[str]] = []
        lefts, placed = [], []
        for word in words:
            if (left := origin(word.start())[0]) - right > _CELL_GAP * size:
                cells.append([])
                lefts.append(left)
            cells[-1].append(word[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            placed.append((left, cells[-1][-1]))
            right = origin(word.end() - 1)[0] + size / 2
        texts = [*map(" ".join, cells)]
        fixed = all(is_code(word.start()) for word in words)
        yield Line(number, texts, lefts, placed, right, origin(typical)[1], round(size, 1), fixed)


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
        if 2 * len({line.page for line in repeats}) > at_height[height]:
            largest = max(line.size for line in repeats)
            if len(repeats) < len(lines) or len({line.text for line in repeats}) > 1:
                largest = min(largest, _TITLE_SIZE * body_size)  # Several slides may have one title.
            furniture.update(id(line) for line in lines if line.size <= largest)
        furniture.update(id(line) for line in lines if _is_page_number(line))
    every = [*itertools.chain(*pages)]
    return [line for line in every if id(line) not in furniture] or every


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
