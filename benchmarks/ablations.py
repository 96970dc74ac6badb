"""The paper's recipe with and without DCA, the separate gate and RL, scored in the paper's single pass.

    python -m benchmarks.ablations SET --out OUT [--arms ring causal_only]

SET holds corpus.jsonl, train.jsonl and test.jsonl. Arms can run side by side, as processes of their own with one OUT.
The same command again resumes, and prints every arm that has finished.
"""

import argparse
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import ring_jax
from ring_jax.bundled import DEMO_BASE
from ring_jax.cli.commands import keep_compiled_programs
from ring_jax.corpus.readers import read_gold
from ring_jax.evaluation.intervals import paired_difference, proportion
from ring_jax.evaluation.scores import measure

ARMS = {"ring": "sft,rl", "causal_only": "sft", "no_separate_gate": "sft"}
"""The stages that are scored. Arms that do not concern RL are compared without it."""
_REFERENCE, _MEASURES = "ring, after sft", ("evidence_recall", "has_answer")


def _run(arm: str, folder: pathlib.Path, base: str, out: pathlib.Path, params: Sequence[str]) -> None:
    files = ["runs/single_pass.gin", *([f"ablations/{arm}.gin"] if arm != "ring" else [])]
    gold, params = read_gold(folder / "test.jsonl"), ["Settings.scorecard_questions = 0", *params]
    stages = ARMS[arm].split(",")
    for count, stage in enumerate(stages, 1):
        if (result := out / f"{arm}, after {stage}.json").exists():
            continue
        options: dict[str, Any] = {
            "questions": folder / "train.jsonl",
            "stages": ["cpt", *stages[:count]],
            "gin_params": params,
        }
        ring = ring_jax.train(folder / "corpus.jsonl", base, out / arm, gin_files=files, **options)
        as_in_the_paper = {"single_pass": True, "decline": False, "unverified": True}
        answers = ring.ask_all([one.question for one in gold], max_general_tokens=48, **as_in_the_paper)
        rows = [measure(*pair) for pair in zip(gold, answers, strict=True)]
        result.write_text(json.dumps({name: [bool(row[name]) for row in rows] for name in _MEASURES}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", type=pathlib.Path)
    parser.add_argument("--out", type=pathlib.Path, required=True)
    parser.add_argument("--base", default=DEMO_BASE)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=[*ARMS])
    parser.add_argument("--gin_param", action="append", default=[])
    args = parser.parse_args()
    keep_compiled_programs()
    for arm in args.arms:
        _run(arm, args.set, args.base, args.out, args.gin_param)
    results = {file.stem: json.loads(file.read_text()) for file in sorted(args.out.glob("*.json"))}
    print("| arm | evidence recall | change, paired | HasAnswer | change, paired |\n" + "| --- " * 5 + "|")
    for name, flags in results.items():
        reference = results.get(_REFERENCE) if name != _REFERENCE else None
        cells = (
            f"{proportion(flags[one])} | {paired_difference(flags[one], reference[one]) if reference else ''}"
            for one in _MEASURES
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
