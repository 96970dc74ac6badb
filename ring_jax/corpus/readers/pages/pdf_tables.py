"""Finds a PDF's tables: a line of several cells, and two or more rows whose cells stand under them."""

import itertools
import re
from collections.abc import Iterator, Sequence

from ring_jax.corpus.readers.pages.pdf_lines import MARKER, Line
from ring_jax.corpus.readers.pages.pdf_words import HYPHEN

_FEWEST_ROWS = 3
_WIDEST_GAP = 4  # Between rows, in font sizes.


def tables(lines: Sequence[Line]) -> Iterator[tuple[list[Line], bool]]:
    """Runs of lines, each with whether it is a table. A table's are its rows, with a cell for each column."""
    prose = start = 0
    while start < len(lines):
        rows, end = _rows(lines, start)
        if len(rows) < _FEWEST_ROWS:
            start += 1
            continue
        yield [*lines[prose:start]], False
        yield [row._replace(cells=[re.sub(f"{HYPHEN} ?", "-", cell) for cell in row.cells]) for row in rows], True
        prose = start = end
    yield [*lines[prose:]], False


def _rows(lines: Sequence[Line], start: int) -> tuple[list[Line], int]:
    """Also where they end. A cell that wraps is several lines, so a row lasts until the first column comes again."""
    header = lines[start]
    if len(header.cells) < 2 or header.is_code or MARKER.match(header.text):
        return [], start
    rows, end, column = [header], start + 1, len(header.cells)
    for at in range(start + 1, len(lines)):
        line, above = lines[at], lines[at - 1]
        is_far = line.page == above.page and rows[-1].baseline - line.baseline > _WIDEST_GAP * line.size
        if (is_far and line.lefts[0] < header.lefts[1] - line.size) or not (cells := _under(header, line)):
            break
        if line.cells == header.cells:  # Again, on a new page.
            continue
        if min(cells) == 0 and column > 0:
            rows.append(line._replace(cells=[""] * len(header.cells)))
        joined = [f"{text} {cells.get(number, '')}".strip() for number, text in enumerate(rows[-1].cells)]
        lowest = min(rows[-1].baseline, line.baseline) if rows[-1].page == line.page else line.baseline
        rows[-1], column = rows[-1]._replace(cells=joined, baseline=lowest), max(cells)
        end = at + 1 if column else end
    return rows if column else rows[:-1], end  # Short lines of prose after a table look like a first column.


def _under(header: Line, line: Line) -> dict[int, str] | None:
    """The line's text by the header's columns. None if it does not keep to them."""
    if abs(header.size - line.size) > 0.2 * line.size:
        return None
    if len(line.cells) == len(header.cells):
        return dict(enumerate(line.cells))
    cells: dict[int, str] = {}
    edges = [left - line.size / 2 for left in header.lefts[1:]]
    for column, group in itertools.groupby(line.words, lambda word: sum(edge <= word.left for edge in edges)):
        lefts, words = zip(*((word.left, word.text) for word in group), strict=True)
        is_apart = column > 0 and bool(cells) and lefts[0] in line.lefts
        if not is_apart and abs(lefts[0] - header.lefts[column]) > line.size * (0.1 if cells else 1):
            return None
        cells[column] = " ".join(words)
    return cells
