"""Whether the default settings carry over to other base models: each is trained on the start of one corpus.

    python -m benchmarks.bases nq-1k BASE ... --documents 115 --out runs/bases [--memorise-only BASE ...]

The questions are the set's `dev` and `test` queries about those documents. The same command again resumes.
"""

import argparse
import itertools
import json
import pathlib
from collections.abc import Sequence

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.commands.eval import evaluate
from ring_jax.corpus.readers import read_documents, read_gold
from ring_jax.corpus.records import Question
from ring_jax.ring import Ring

_MEASURES = {"evidence_recall": "evidence recall", "has_answer": "HasAnswer", "f1": "F1"}


def _cells(ring: Ring, gold: Sequence[Question]) -> list[str]:
    cpt = ring.folder.progress("cpt")
    memorised = [f"{cpt['report']['recited']} of {cpt['report']['units']}", str(cpt["step"])]
    if not gold:
        return memorised + [""] * len(_MEASURES)
    scores = evaluate(ring, gold, "dev and test").scores.groups["all"]
    return memorised + [str(scores[name]) for name in _MEASURES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", type=pathlib.Path, help="a folder with corpus.*, dev.* and test.*")
    parser.add_argument("bases", nargs="*")
    parser.add_argument("--memorise-only", nargs="+", default=[], metavar="BASE", help="these get CPT alone")
    parser.add_argument("--documents", type=int, required=True, help="use only the corpus's first so many")
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--gin_param", action="append", default=[])
    args = parser.parse_args()
    keep_freed_memory()
    files = {file.name.partition(".")[0]: file for file in args.set.iterdir()}
    documents = [*itertools.islice(read_documents(files["corpus"]), args.documents)]
    args.out.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"id": one.id, "title": one.title, "text": one.text}) + "\n" for one in documents)
    (corpus := args.out / "corpus.jsonl").write_text("".join(rows), encoding="utf-8")
    ids = {one.id for one in documents}
    gold = [one for part in ("dev", "test") for one in read_gold(files[part]) if one.document in ids]

    columns = ["base", "units recited word for word", "steps of CPT", *_MEASURES.values()]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for base in [*args.bases, *args.memorise_only]:
        name, whole = pathlib.PurePath(base).name, base in args.bases
        ring = ring_jax.train(corpus, base, args.out / name, stages=None if whole else "cpt", gin_params=args.gin_param)
        print(f"| {' | '.join([name, *_cells(ring, gold if whole else [])])} |", flush=True)
        del ring  # Two bases may not fit at once.
    print(f"Questions: {len(gold)}")


if __name__ == "__main__":
    main()
