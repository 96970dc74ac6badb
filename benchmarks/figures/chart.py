"""The README's chart, from the figure `comparison`: shares with their intervals as bars, and the time to an answer."""

import html
import re

from benchmarks.figures import Figure

_LABEL, _PANEL, _BAR, _ROW, _TOP, _WIDTH = 225, 192, 135, 26, 40, 860
_METHODS = {
    "ring": "RING",
    "rag-pick": "BM25, RING's pick and reader",
    "rag-bm25": "RAG: BM25",
    "rag-dense": "RAG: dense",
    "rag-hybrid": "RAG: hybrid",
    "rag-rerank": "RAG: dense, reranked",
}
_MEASURES = {"evidence recall": "Finds the passage", "HasAnswer": "Holds the answer", "F1": "Answer F1"}


def _text(words: str, x: float, y: int, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13}"{more}>{html.escape(words)}</text>'


def _bar(cell: str, x: int, y: int, colour: str) -> list[str]:
    value, low, high = map(float, re.findall(r"[\d.]+", cell))
    return [
        f'<rect x="{x}" y="{y}" width="{_BAR * value / 100:.0f}" height="17" fill="{colour}"/>',
        f'<path d="M{x + _BAR * low / 100:.0f} {y + 8.5}H{x + _BAR * high / 100:.0f}" stroke="#1f2328"/>',
        _text(f"{value:.1f}%", x + _BAR * high / 100 + 6, y),
    ]


def chart() -> str:
    header, *rows = Figure.load("comparison").tables[0]
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    lefts = [_LABEL + _PANEL * number for number in range(len(_MEASURES) + 1)]
    shapes = [_text(*one, 11, ' font-weight="bold"') for one in zip([*_MEASURES.values(), "Time"], lefts, strict=True)]
    for number, (method, name) in enumerate(_METHODS.items()):
        y, own = _TOP + _ROW * number, cells[method]
        shapes += [_text(name, 14, y), _text(f"{own['seconds an answer']} s", lefts[-1], y)]
        for measure, x in zip(_MEASURES, lefts, strict=False):
            shapes += _bar(own[measure], x, y, "#1f6feb" if method == "ring" else "#9aa4b0")
    size = f'width="{_WIDTH}" height="{_TOP + _ROW * len(_METHODS) + 6}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} rx="6" fill="#fff"/>', *shapes, "</svg>\n"])
