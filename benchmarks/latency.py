"""The time to an answer once the model is loaded, beside RAG's with the same reader, one question at a time.

python -m benchmarks.latency RUN --corpus nq-1k/corpus.jsonl.gz --questions nq-1k/test.jsonl.gz --out OUT

A question is timed again if anything was compiled for it. The methods take turns.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ring_jax
from ring_jax.answering.records import Answer
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.comparison.trials import spread
from ring_jax.corpus.readers import read_gold

_MOMENTS: dict[str, Callable[[Answer], Any]] = {
    "first text": lambda answer: answer.recalling or answer.evidence or answer.answer,
    "the picked passage": lambda answer: answer.evidence or answer.answer,
    "the answer's first word": lambda answer: answer.answer,
}


def _timed(ask: Callable[..., Answer], question: str) -> list[float]:
    began, seen = time.perf_counter(), dict[str, float]()

    def watch(answer: Answer) -> None:
        for name, reached in _MOMENTS.items():
            if reached(answer):
                seen.setdefault(name, time.perf_counter() - began)

    ask(question, watch=watch)
    whole = time.perf_counter() - began
    return [*(seen.get(name, whole) for name in _MOMENTS), whole]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    for name in ("corpus", "questions", "out"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--count", type=int, default=20)
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    rivals, gold, compiled = ring_jax.rivals(args.run, args.corpus, args.out), read_gold(args.questions), list[str]()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    times: dict[str, list[list[float]]] = {name: [] for name in ("ring", "rag-pick", "rag-rerank")}
    for number in spread(args.count, len(gold)):
        for name, rows in times.items():
            compiled.clear()
            row = _timed(rivals[name].ask, gold[number].question)
            rows.append(_timed(rivals[name].ask, gold[number].question) if compiled else row)
    print(f"| seconds: mean (longest) | {' | '.join(_MOMENTS)} | whole answer |\n" + "| --- " * 5 + "|")
    for name, rows in times.items():
        print(f"| {name} |", " | ".join(f"{np.mean(one):.2f} ({max(one):.2f})" for one in zip(*rows, strict=True)), "|")


if __name__ == "__main__":
    main()
