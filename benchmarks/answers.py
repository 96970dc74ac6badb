"""How well runs answer, and how well they know when not to.

    python -m benchmarks.answers RUN[:STAGE] ... --questions nq-1k/test.jsonl.gz [--corpus FILE --out OUT]

The runs must share a corpus and a base model. With --corpus, RAG answers too. Differences are from the first row.
"""

import argparse
from collections.abc import Mapping, Sequence

import numpy as np

import ring_jax
from benchmarks import shortcuts
from benchmarks.rewording import REWORDINGS
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus.records import Question
from ring_jax.evaluation.evaluate import read_gold
from ring_jax.evaluation.scores import measure
from ring_jax.jobs.preparing import read_general
from ring_jax.ring import Ring
from ring_jax.scoring.intervals import mean, paired_difference, proportion
from ring_jax.search.answering import search_all
from ring_jax.search.records import Answer

_MEASURES = {"evidence_recall": "evidence recall", "has_answer": "HasAnswer", "f1": "F1"}


def _column(name: str, gold: Sequence[Question], answers: Sequence[Answer]) -> list[float]:
    return [measure(*pair)[name] for pair in zip(gold, answers, strict=True)]


def _table(gold: Sequence[Question], rows: Mapping[str, Sequence[Answer]], first: Sequence[Answer]) -> None:
    print(f"\n| | {' | '.join(f'{name} | paired' for name in _MEASURES.values())} | words |\n" + "| --- " * 8 + "|")
    for name, answers in rows.items():
        cells = [name]
        for key in _MEASURES:
            own = _column(key, gold, answers)
            cells += [
                str(mean(own)),
                "" if answers is first else str(paired_difference(own, _column(key, gold, first))),
            ]
        words = np.mean([len(one.answer.split()) for one in answers if not one.declined])
        print(f"| {' | '.join(cells)} | {words:.1f} |", flush=True)


def _searched(ring: Ring, questions: Sequence[str]) -> list[Answer]:
    """The base model's own responses are left unwritten."""
    return search_all(ring.memory, questions, ring.settings.search)


def _robustness(ring: Ring, gold: Sequence[Question], plain: Sequence[Answer], args: argparse.Namespace) -> None:
    recall = np.mean(_column("evidence_recall", gold, plain))
    for name, reword in REWORDINGS.items() if args.reworded else ():
        rng = np.random.default_rng(0)
        found = _column("evidence_recall", gold, _searched(ring, [reword(one.question, rng) for one in gold]))
        print(f"Evidence recall {name}: {mean(found)}, or {np.mean(found) / recall:.0%} of the plain one.", flush=True)
    if args.foreign:
        others = [one.question for one in read_gold(args.foreign) if ring.memory.catalog.coverage(one.document) is None]
        others = others[:: args.every]
        refused = proportion(one.evidence is None for one in _searched(ring, others))
        print(f"Not answered from a passage, of {len(others)} questions about other documents: {refused}", flush=True)
    if args.general:
        prompts = [one.prompt for one in read_general(args.general)][:: args.every]
        answers = _searched(ring, prompts)
        answered = proportion(one.evidence is not None for one in answers)
        print(f"Answered from a passage, of {len(prompts)} general requests: {answered}")
        print(f"Declined, of those: {proportion(one.declined for one in answers)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--corpus")
    parser.add_argument("--out", help="keeps RAG's index")
    parser.add_argument("--rivals", default="rag-bm25,rag-reader")
    parser.add_argument("--unrecited", action="store_true", help="look units up, and do not recite them")
    parser.add_argument("--reworded", action="store_true", help="also ask the first run in other ways")
    parser.add_argument("--foreign", help="also ask those of these questions whose `document` the runs lack")
    parser.add_argument("--general", help="also make these requests, which need no documents")
    parser.add_argument("--every", type=int, default=1, help="of those two files, take one row in this many")
    args = parser.parse_args()
    keep_freed_memory()
    keep_compiled_programs()
    shortcuts.share_sights()
    gold, rows = read_gold(args.questions), dict[str, Sequence[Answer]]()
    questions = [one.question for one in gold]
    for name in args.runs:
        run, _, stage = name.partition(":")
        ring = ring_jax.load(run, stage=stage or None)
        if args.unrecited:
            shortcuts.look_units_up(ring)
        limit = ring.settings.search.max_answer_tokens
        rows[name] = answers = ring.ask_all(questions, max_general_tokens=limit)
        rows[f"{name}, --always-search"] = always = ring.ask_all(questions, max_general_tokens=limit, threshold=0)
        right = [
            (one, its) for one, its, hit in zip(gold, answers, _column("has_answer", gold, always), strict=True) if hit
        ]
        if right:
            lost = proportion(not measure(*pair)["has_answer"] for pair in right)
            print(f"\n{name} loses this share of --always-search's {len(right)} right answers: {lost}", flush=True)
        _robustness(ring, gold, answers, args)
        args.reworded = False
    if args.corpus:
        rivals = ring_jax.rivals(args.runs[0].partition(":")[0], args.corpus, args.out)
        rows |= {name: rivals[name].ask_all(questions) for name in args.rivals.split(",")}
    names = [*rows]
    _table(gold, rows, rows[names[0]])


if __name__ == "__main__":
    main()
