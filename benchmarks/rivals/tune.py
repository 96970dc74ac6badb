"""Tries the rivals' main settings, on questions that will not be reported.

    python -m benchmarks.rivals.tune RUN wiki-dev --out build/tuning --studies adapters tuning

RUN gives the base model, the way of reading and the time that `full` and `lora` get. Each study is a table, whose
changes are from its first row, paired by question. `--methods` picks rows from all the studies.
"""

import argparse
import collections
import dataclasses
import json
import pathlib
from collections.abc import Sequence

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.comparison.parts.parametric import Adapting
from ring_jax.comparison.rivals import Rivals
from ring_jax.comparison.setup import Request
from ring_jax.comparison.trials import Trials
from ring_jax.evaluation.intervals import mean, paired_difference
from ring_jax.evaluation.scores import measure

Try = tuple[str, ...]
"""A method, and its bindings."""

_E5 = (
    "Retrieval.encoder='intfloat/e5-small-v2'",
    "Retrieval.query_prefix='query: '",
    "Retrieval.passage_prefix='passage: '",
)
_FIVE = "Parametric.drills=0", "Parametric.epochs=1", "Parametric.learning_rate=3e-4"

STUDIES: dict[str, list[Try]] = {
    "retrieval": [
        ("rag-bm25",),
        ("rag-bm25", "Retrieval.k=2"),
        ("rag-dense",),
        ("rag-dense", *_E5),
        ("rag-rerank",),
        ("rag-rerank", "Retrieval.reranked=3"),
    ],
    "temperature": [("rag-token", f"Marginal.temperature={value}") for value in (0.05, 0.01, 0.002)],
    "joint": [("rag-token",), ("rag-token", "Marginal.steps=140")],
    "one-passage": [
        ("p-rag", *_FIVE),
        ("p-rag", "Parametric.drills=0", "Parametric.epochs=3"),
        ("p-rag", "Parametric.k=3"),
        ("p-rag",),
    ],
    "adapters": [
        ("base",),
        ("p-rag",),
        ("dyp-rag",),
        ("dyp-rag", "Translation.width=8"),
        ("dyp-rag", "Translation.learning_rate=1e-3", "Translation.scaled=True"),
    ],
    "tuning": [
        *(("lora", f"Tuning.lora_learning_rate={rate}") for rate in ("1e-3", "3e-3", "1e-2", "3e-2")),
        *(("full", f"Tuning.full_learning_rate={rate}") for rate in ("1e-4", "4e-4", "1.6e-3", "6.4e-3")),
    ],
}
_MOST_ASKED = 6


def _most_asked(run: str, rivals: Rivals, out: pathlib.Path, bindings: Sequence[str]) -> Rivals:
    """A corpus of the few units that have the most questions, so that a search all but surely finds the right one."""
    units = [unit for unit, _ in collections.Counter(rivals.gold_units.values()).most_common(_MOST_ASKED)]
    rows = ({"id": str(number), "title": unit.title, "text": unit.content} for number, unit in enumerate(units))
    (corpus := out / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    gold = [one for one, unit in rivals.gold_units.items() if unit in units]
    return dataclasses.replace(ring_jax.rivals(run, corpus, out / "few", gin_params=bindings), gold=gold)


def _study(rivals: Rivals, tries: Sequence[Try], request: Request, common: Sequence[str]) -> None:
    gold, first, adapters = rivals.gold, None, any("p-rag" in one[0] or "pt-rag" in one[0] for one in tries)
    header = ["method", "settings", "HasAnswer", "change", "F1", "change"]
    header += ["less the wrong adapters' HasAnswer"] if adapters else []
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name, *bindings in tries:
        settings = Request.read(request.out, request.corpus, None, None, (), [*common, *bindings]).comparison
        tried = dataclasses.replace(rivals, settings=settings)
        method = tried[name]
        found = method.find(texts := [one.question for one in gold])
        rows = [*map(measure, gold, method.reader.read(texts, found))]
        scores = [[row[key] for row in rows] for key in ("has_answer", "f1")]
        first, cells = first or scores, [name, " ".join(f"`{one}`" for one in bindings)]
        for own, theirs in zip(scores, first, strict=True):
            cells += [str(mean(own)), "" if own is theirs else str(paired_difference(own, theirs))]
        if isinstance(method.reader, Adapting):
            cells += [str(paired_difference(scores[0], Trials(tried).with_wrong_adapters(method.reader, found)))]
        print(f"| {' | '.join(cells + [''] * (len(header) - len(cells)))} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("set", type=pathlib.Path, help="a folder with corpus.*, train.*, and dev.* or heldout.*")
    parser.add_argument("--out", type=pathlib.Path, required=True, help="keeps what has been trained")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=[*STUDIES])
    parser.add_argument("--methods", nargs="+", choices=sorted({one[0] for study in STUDIES.values() for one in study}))
    parser.add_argument("--gin_param", action="append", default=[], help="a binding for every row")
    args = parser.parse_args()
    keep_freed_memory()
    files = {file.name.partition(".")[0]: file for file in args.set.iterdir()}
    corpus, questions, out = files["corpus"], files.get("dev") or files["heldout"], args.out / "whole"
    rivals = ring_jax.rivals(
        args.run, corpus, out, questions=questions, train_questions=files.get("train"), gin_params=args.gin_param
    )
    for study in args.studies:
        if tries := [one for one in STUDIES[study] if one[0] in (args.methods or one)]:
            own = _most_asked(args.run, rivals, args.out, args.gin_param) if study == "one-passage" else rivals
            _study(own, tries, Request.read(out, corpus, None, None, (), ()), args.gin_param)


if __name__ == "__main__":
    main()
