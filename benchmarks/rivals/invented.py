"""HasAnswer on the demo's invented facts, which no base model has seen, for each kind of question apart.

    python -m benchmarks.rivals.invented runs/demo --out build/invented

The questions are model-written. A two-hop question describes its subject by one unit, and is answered by another.
Half of the claims to verify are true. A response to one is scored by its first "yes" or "no", since it may hold both.
"""

import argparse
import pathlib

import ring_jax
from ring_jax.bundled import BUNDLED
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.corpus.records import Question
from ring_jax.evaluation.evaluate import read_gold
from ring_jax.scoring.intervals import proportion
from ring_jax.scoring.matching import has_answer, normalise

_HERE = pathlib.Path(__file__).parent
KINDS = {
    "one hop": BUNDLED / "demo_heldout.jsonl",
    "two hops": _HERE / "two_hop.jsonl",
    "fact verification": _HERE / "verification.jsonl",
    "slot filling": _HERE / "slot_filling.jsonl",
}
_VERDICTS = ("yes", "no")


def is_right(question: Question, response: str) -> bool:
    if question.answers[0] in _VERDICTS:
        response = next((word for word in normalise(response).split() if word in _VERDICTS), "")
    return has_answer(response, question.answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the demo's")
    parser.add_argument("--out", required=True, help="keeps indexes, and what has been trained")
    parser.add_argument("--methods", nargs="+", default=["ring", "base", "rag-bm25", "rag-rerank", "lora", "p-rag"])
    parser.add_argument("--gin_file", action="append", default=[])
    args = parser.parse_args()
    keep_freed_memory()
    corpus, training = BUNDLED / "demo_corpus.jsonl", BUNDLED / "demo_train.jsonl"
    rivals = ring_jax.rivals(args.run, corpus, args.out, train_questions=training, gin_files=args.gin_file)
    sets = {kind: read_gold(file) for kind, file in KINDS.items()}
    print("| |", " | ".join(f"{kind} ({len(one)})" for kind, one in sets.items()), "|\n" + "| --- " * 5 + "|")
    for name in args.methods:
        answers = iter(rivals[name].ask_all([one.question for questions in sets.values() for one in questions]))
        cells = [proportion(is_right(one, next(answers).answer) for one in questions) for questions in sets.values()]
        print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
