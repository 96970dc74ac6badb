"""The README's chart, from the figure `answers`: shares with their intervals."""

import re

from benchmarks.figures import Figure
from ring_jax.comparison.charts import bars
from ring_jax.evaluation.intervals import Estimate

_METHODS = {
    "nq-1k": "RING",
    "rag-pick": "RAG: BM25",
    "rag-hybrid": "RAG: hybrid",
    "rag-rerank": "RAG: dense, reranked",
}
_MEASURES = {"evidence recall": "Finds the passage", "HasAnswer": "Holds the answer", "F1": "Answer F1"}


def chart() -> str:
    header, *rows = Figure.load("answers").tables[0]
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    def estimate(cell: str) -> Estimate:
        value, low, high = (float(x) / 100 for x in re.findall(r"[\d.]+", cell))
        return Estimate(value, low, high, count=0)

    return bars({title: {_METHODS[x]: estimate(cells[x][name]) for x in _METHODS} for name, title in _MEASURES.items()})
