"""Adds three corpora one after another, and gives the evidence recall on each at the end.

    python -m benchmarks.continual wiki-dev wiki-test --out runs/continual

The third is the demo's. The same command again resumes. Nothing is read out, since only the search is measured.
"""

import argparse
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

import ring_jax
from ring_jax.bundled import BUNDLED, DEMO_BASE
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.commands.info import info
from ring_jax.corpus.records import Question
from ring_jax.evaluation.evaluate import read_gold
from ring_jax.evaluation.scores import score
from ring_jax.search.asking import begun
from ring_jax.search.library import Library
from ring_jax.search.records import Query
from ring_jax.search.settings import Search

ARMS: dict[str, tuple[str, dict[str, Any]]] = {"new": ("an expert each", {}), "into": ("one expert", {"into": "main"})}
QUIET = ["Settings.scorecard_questions = 0"]


def _recalls(memory: Library, search: Search, sets: Sequence[Sequence[Question]]) -> list[str]:
    """The sets are searched together, so that a unit is recited once."""
    answers = iter(begun(memory, [Query(one.question) for questions in sets for one in questions], search))
    scores = (score(questions, [next(answers) for _ in questions], memory.catalog) for questions in sets)
    return [str(one.groups["all"]["evidence_recall"]) for one in scores]


def _row(name: str, cells: Sequence[str]) -> None:
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs=2, type=pathlib.Path, help="folders with corpus.jsonl and heldout.jsonl")
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--every", type=int, default=1, help="ask one question in this many")
    args = parser.parse_args()
    keep_freed_memory()
    first, second = (folder / "corpus.jsonl" for folder in args.sets)
    later = {"wiki": second, "demo": BUNDLED / "demo_corpus.jsonl"}
    gold = [*(folder / "heldout.jsonl" for folder in args.sets), BUNDLED / "demo_heldout.jsonl"]
    sets = [read_gold(file)[:: args.every] for file in gold]
    if not (args.out / "first" / "run.json").exists() or not info(args.out / "first")["finished"]:
        ring_jax.train(first, DEMO_BASE, args.out / "first", gin_params=QUIET)

    print("| |", " | ".join(f"corpus {i} ({len(one)})" for i, one in enumerate(sets, 1)), "|\n" + "| --- " * 4 + "|")
    for arm in args.arms:
        (title, options), run = ARMS[arm], args.out / arm
        if not run.exists():
            shutil.copytree(args.out / "first", run)
        for name, corpus in later.items():
            ring_jax.add(run, corpus, name, gin_params=QUIET, **options)
        ring = ring_jax.load(run)
        _row(title, _recalls(ring.memory, ring.settings.search, sets))
        if len(ring.memories) > 1:  # An added expert is trained as a run of its own, and is stored as one.
            pairs = zip(ring.memories, sets, strict=True)
            _row("a run of its own", [_recalls(Library([one]), ring.settings.search, [its])[0] for one, its in pairs])


if __name__ == "__main__":
    main()
