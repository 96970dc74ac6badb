"""Tries each rival's main settings, on questions that will not be reported.

    python -m benchmarks.rivals.tune RUN wiki-dev --out build/tuning

RUN gives the base model and the way of reading, and may be of any corpus. The rivals that train take the few
documents with the most questions. The others take every document, and every other question.
"""

import argparse
import collections
import dataclasses
import json
import pathlib

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.comparison.setup import Request
from ring_jax.corpus.readers import read_documents
from ring_jax.corpus.records import Question
from ring_jax.evaluation.evaluate import read_gold
from ring_jax.evaluation.scores import measure
from ring_jax.scoring.intervals import mean

_E5 = (
    "Retrieval.encoder='intfloat/e5-small-v2'",
    "Retrieval.query_prefix='query: '",
    "Retrieval.passage_prefix='passage: '",
)
# No floor on the steps, so that a few documents get the epochs that a whole corpus would.
_SHORT = "Tuning.least_steps=0", "Tuning.qa_epochs=0.5"
_SHARP = (*_E5, "Marginal.temperature=0.01")
_SHARPER = (*_E5, "Marginal.temperature=0.002")
_STRONG = ("Parametric.learning_rate=1e-3",)

RETRIEVING: dict[str, list[tuple[str, ...]]] = {
    "rag-bm25": [(), ("Retrieval.k=2",)],
    "rag-dense": [(), _E5],
    "rag-rerank": [(), ("Retrieval.reranked=1",)],
    "rag-hyde": [(), _E5],
    "rag-rewrite": [(), _E5],
    "rag-sequence": [_E5, _SHARP, _SHARPER],
    "rag-token": [_E5, _SHARP, _SHARPER],
}
TRAINING: dict[str, list[tuple[str, ...]]] = {
    "base": [()],
    "p-rag": [(), ("Parametric.k=1",), _STRONG, (*_STRONG, "Parametric.k=1")],
    "pt-rag": [(), ("Parametric.k=1",), (*_STRONG, "Parametric.k=1")],
    "dyp-rag": [("Parametric.k=1", *more) for more in ((), ("Translation.learning_rate=1e-3",))],
    "lora": [(*_SHORT, f"Tuning.lora_learning_rate={rate}") for rate in ("1e-3", "3e-3")],
    "full": [(*_SHORT, f"Tuning.full_learning_rate={rate}") for rate in ("1e-4", "4e-4")],
    "rag-token": [_SHARP, (*_SHARP, "Marginal.steps=30")],
}


def _try(
    run: str, corpus: pathlib.Path, out: pathlib.Path, gold: list[Question], grid: dict[str, list[tuple[str, ...]]]
) -> None:
    rivals = ring_jax.rivals(run, corpus, out)
    for name, tries in grid.items():
        for bindings in tries:
            settings = Request.read(out, corpus, None, None, (), bindings).comparison
            answers = dataclasses.replace(rivals, settings=settings)[name].ask_all([one.question for one in gold])
            rows = [*map(measure, gold, answers)]
            shares = (f"{mean(row[key] for row in rows).value:.1%}" for key in ("has_answer", "f1", "evidence_recall"))
            print("|", " | ".join([name, " ".join(bindings) or "default", str(len(gold)), *shares]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("set", type=pathlib.Path, help="a folder with corpus.jsonl and heldout.jsonl")
    parser.add_argument("--out", type=pathlib.Path, required=True, help="keeps what has been trained")
    parser.add_argument("--methods", nargs="+", choices=RETRIEVING | TRAINING, default=[*RETRIEVING, *TRAINING])
    parser.add_argument("--documents", type=int, default=3)
    args = parser.parse_args()
    keep_freed_memory()
    corpus, few, gold = args.set / "corpus.jsonl", args.out / "few.jsonl", read_gold(args.set / "heldout.jsonl")
    args.out.mkdir(parents=True, exist_ok=True)
    kept = dict(collections.Counter(one.document for one in gold).most_common(args.documents))
    rows = ({"id": one.id, "title": one.title, "text": one.text} for one in read_documents(corpus) if one.id in kept)
    few.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print("| method | settings | questions | HasAnswer | F1 | evidence recall |\n" + "| --- " * 6 + "|")
    for file, questions, grid in (
        (corpus, gold[::2], RETRIEVING),
        (few, [one for one in gold if one.document in kept], TRAINING),
    ):
        if chosen := {name: tries for name, tries in grid.items() if name in args.methods}:
            _try(args.run, file, args.out / file.stem, questions, chosen)


if __name__ == "__main__":
    main()
