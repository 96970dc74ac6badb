"""Puts a PDF page's lines in the order in which they are read, which need not be that in which they were drawn."""

import itertools
from collections.abc import Iterator, Sequence

from ring_jax.corpus.readers.pages.pdf_lines import Line

_FEWEST_LINES, _FEWEST_NUMBERED, _WORDS_OF_PROSE = 3, 4, 4
_RUN_GAP = 2.0  # In font sizes.


def in_reading_order(lines: Sequence[Line]) -> list[Line]:
    ordered: list[list[Line]] = []
    for run in _runs([*_by_columns(_without_line_numbers(lines))]):
        ordered.insert(next((at for at, other in enumerate(ordered) if _stands_over(run, other)), len(ordered)), run)
    return [*itertools.chain(*ordered)]


def _is_prose(texts: Sequence[str]) -> bool:
    """Its lines are full, and its sentences run on from one to the next, as a table's cells do not."""
    run_on = sum(below[0].islower() and not above.endswith((".", ";")) for above, below in itertools.pairwise(texts))
    is_full = sum(len(text.split()) for text in texts) >= _WORDS_OF_PROSE * len(texts)
    return is_full and 4 * run_on >= len(texts) - 1 and any(". " in f"{text} " for text in texts)


def _without_line_numbers(lines: Sequence[Line]) -> Sequence[Line]:
    """They stand in the margin beside prose, and count its lines: every one, or one in five or ten."""
    numbered = {at: int(one.cells[0]) for at, one in enumerate(lines) if one.cells[0].isdecimal() and one.words[1:]}
    steps = [numbered[b] - numbered[a] == b - a for a, b in itertools.pairwise(numbered)]
    bare = [one.of(one.page, one.words[1:]) if at in numbered else one for at, one in enumerate(lines)]
    if len(numbered) < _FEWEST_NUMBERED or 2 * sum(steps) < len(steps) or any(bare[at].cells[1:] for at in numbered):
        return lines
    return bare if _is_prose([one.text for one in bare[min(numbered) : max(numbered) + 1]]) else lines


def _by_columns(lines: Sequence[Line]) -> Iterator[Line]:
    """Columns of prose that were drawn row by row."""
    for count, group in itertools.groupby(lines, lambda line: len(line.cells)):
        rows = [*group]
        columns = [[row.cell(number) for row in rows] for number in range(count if count > 1 else 0)]
        is_prose = (
            len(rows) >= _FEWEST_LINES and columns and all(_is_prose([one.text for one in own]) for own in columns)
        )
        yield from itertools.chain(*columns) if is_prose else rows


def _runs(lines: Sequence[Line]) -> list[list[Line]]:
    """Lines that follow each other down the page."""
    runs: list[list[Line]] = []
    for line in lines:
        if (
            runs
            and 0 < runs[-1][-1].baseline - line.baseline < _RUN_GAP * line.size
            and _overlap(runs[-1][-1:], [line])
        ):
            runs[-1].append(line)
        else:
            runs.append([line])
    return runs


def _overlap(one: Sequence[Line], other: Sequence[Line]) -> bool:
    lefts, rights = (
        [min(x.lefts[0] for x in own) for own in (one, other)],
        [max(x.right for x in own) for own in (one, other)],
    )
    return max(lefts) < min(rights)


def _stands_over(one: Sequence[Line], other: Sequence[Line]) -> bool:
    return one[-1].baseline > other[0].baseline + other[0].size / 2 and _overlap(one, other)
