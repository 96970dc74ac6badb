"""Makes the primer that the package ships, from public questions and the bundled lessons.

    python -m benchmarks.primer DATA --out DIR [--stages sft] [--gin_param ...] [--ship]

DATA holds pool/, squad2/ and boolq/, each with corpus.jsonl.gz and train.jsonl.gz. docs/primer.md says what they are.
"""

import argparse
import dataclasses
import gzip
import json
import pathlib
import tempfile

import ring_jax
from ring_jax.cli.allocator import keep_freed_memory
from ring_jax.cli.printing import exam_text
from ring_jax.priming.making import SHIPPED
from ring_jax.run.primer import TOKEN_VECTORS

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_POOL = {"wiki": ("wiki",), "other": ("reddit", "amazon", "fairytale")}
# Wikipedia, the rest of the pool, squad2, boolq, and the bundled lessons.
_BINDINGS = [
    "Priming.shares = (34, 12, 12, 4, 38)",
    "Priming.steps = 2400",
    "Priming.search_steps = 3000",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--out", required=True)
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--stages")
    parser.add_argument("--primer")
    parser.add_argument("--ship", action="store_true", help="also put it in the package")
    parser.add_argument("--gin_param", action="append", default=[])
    args = parser.parse_args()

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch, gzip.open(args.data / "pool/train.jsonl.gz", "rt") as lines:
        rows, questions = [*lines], [pathlib.Path(scratch, "pool", f"{name}.jsonl") for name in _POOL]
        questions[0].parent.mkdir()
        for file, sources in zip(questions, _POOL.values(), strict=True):
            file.write_text("".join(row for row in rows if json.loads(row)["source"] in sources))
        primer = ring_jax.prime(
            args.base,
            args.out,
            corpus=[args.data / name / "corpus.jsonl.gz" for name in ("pool", "pool", "squad2", "boolq")],
            questions=[*questions, *(args.data / name / "train.jsonl.gz" for name in ("squad2", "boolq"))],
            primer=args.primer,
            stages=args.stages,
            gin_params=[*_BINDINGS, *args.gin_param],
        )
    print(exam_text(primer.exam))
    if args.ship:
        dataclasses.replace(primer, arrays={x: primer.arrays[x] for x in primer.arrays if x != TOKEN_VECTORS}).save(
            SHIPPED
        )


if __name__ == "__main__":
    main()
