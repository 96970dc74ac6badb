"""The README's chart: shares with their intervals, as bars."""

import html
import re
from collections.abc import Mapping

from benchmarks.figures import Figure, Table

_PANEL, _LABEL, _BAR, _ROW = 430, 165, 205, 26


def _panel(title: str, table: Table, column: int, names: Mapping[str, str], left: int) -> list[str]:
    cells, shapes = (
        {row[0]: row[column] for row in table},
        [f'<text x="{left}" y="24" font-weight="bold">{title}</text>'],
    )
    for number, (key, name) in enumerate(names.items()):
        value, low, high = map(float, re.findall(r"[\d.]+", cells[key]))
        x, y, colour = left + _LABEL, 40 + _ROW * number, "#1f6feb" if name.startswith("RING") else "#9aa4b0"
        shapes += [
            f'<text x="{left}" y="{y + 13}">{html.escape(name)}</text>',
            f'<rect x="{x}" y="{y}" width="{_BAR * value / 100:.0f}" height="17" fill="{colour}"/>',
            f'<path d="M{x + _BAR * low / 100:.0f} {y + 8.5}H{x + _BAR * high / 100:.0f}" stroke="#1f2328"/>',
            f'<text x="{x + _BAR * high / 100 + 6:.0f}" y="{y + 13}">{value:.0f}%</text>',
        ]
    return shapes


def chart() -> str:
    finding = {
        "ring": "RING",
        "ring --always-search": "RING, never declining",
        "rag-bm25": "RAG: BM25",
        "rag-dense": "RAG: dense",
        "rag-rerank": "RAG: dense, reranked",
    }
    answering = {"rag-bm25": "RAG: BM25", "rag-reader": "BM25, RING's reader"}
    own = _panel(
        "Answer F1 (1,018 passages)", Figure.load("nq-1k").tables[0], 5, {"runs/docs": "RING"} | answering, _PANEL + 14
    )
    shapes = _panel("Finds the answer's passage (4,058 passages)", Figure.load("nq-4k").tables[2], 1, finding, 14) + own
    size = f'width="{2 * _PANEL}" height="180"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} rx="6" fill="#fff"/>', *shapes, "</svg>\n"])
