"""Trains on the READMEs of two installed packages, with the defaults, and counts the right answers by kind.

    pip install rich==15.0.0 bm25s==0.3.17 && python -m benchmarks.manuals --out runs/manuals

The questions are model-written. An answer is right if it holds a gold one, or if none is quoted where there is none.
"""

import argparse
import collections
import importlib.metadata
import json
import pathlib

import ring_jax
from ring_jax.bundled import DEMO_BASE
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.evaluation.matching import has_answer

MANUALS = ("rich", "bm25s")
_COLUMNS = ("asked", "right", "wrong but given", "declined", "right passage")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=pathlib.Path, required=True, help="gets the runs, and every answer")
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    args.out.mkdir(parents=True, exist_ok=True)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    answerable = set[str]()
    for name in MANUALS:
        (manual := args.out / f"{name}.md").write_text(importlib.metadata.metadata(name)["Description"], "utf-8")
        ring = ring_jax.train(manual, DEMO_BASE, args.out / name)
        rows = [*map(json.loads, pathlib.Path(__file__).with_name(f"{name}.jsonl").read_text("utf-8").splitlines())]
        for row, answer in zip(rows, ring.ask_all([row["question"] for row in rows]), strict=True):
            evidence, gold = answer.evidence, row["answers"]
            right = bool(evidence and has_answer(answer.answer, gold)) if gold else evidence is None
            counts[row["kind"]].update(
                {"asked": 1, "right": right, "right passage": bool(evidence and has_answer(evidence.content, gold))}
                | {"declined": answer.declined, "wrong but given": bool(evidence) and not right}
            )
            answerable |= {row["kind"]} if gold else set()
            row |= {"answer": answer.answer, "right": right, "confidence": answer.confidence}
        (args.out / f"{name}.answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"| kind | {' | '.join(_COLUMNS)} |\n" + "| --- " * 6 + "|")
    counts["all with an answer"] = sum(
        (own for kind, own in counts.items() if kind in answerable), collections.Counter()
    )
    for kind, own in counts.items():
        print(f"| {kind} | {' | '.join(str(+own[column]) for column in _COLUMNS)} |")


if __name__ == "__main__":
    main()
