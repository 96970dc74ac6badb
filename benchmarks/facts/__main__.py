"""Runs the generated-facts benchmark and prints its tables. The same command again runs only what is missing.

python -m benchmarks.facts --workers 2
python -m benchmarks.facts --arms ring more_sft --results benchmarks/facts/reported.json    # The stored figures.
"""

import argparse
import dataclasses
import json
import pathlib

from benchmarks.facts.measuring import Bench, Result
from benchmarks.facts.scheduling import run_study
from benchmarks.facts.studies import STUDIES
from benchmarks.facts.tables import tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--study", choices=STUDIES, default="reported")
    parser.add_argument("--out", type=pathlib.Path, default="runs/facts", help="for the base model and the runs")
    parser.add_argument("--results", type=pathlib.Path, help="the default is OUT/STUDY.json")
    parser.add_argument("--arms", nargs="+", help="only these, and those that they need")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the study's")
    parser.add_argument("--workers", type=int, default=1, help="processes, which share the accelerator if there is one")
    parser.add_argument("--questions", type=int, default=512, help="held-out questions for each run")
    parser.add_argument("--pretraining-steps", type=int, default=4000)
    parser.add_argument("--gin_param", action="append", default=[], help="a binding for every arm")
    args = parser.parse_args()

    study = STUDIES[args.study]
    if unknown := set(args.arms or ()) - {arm.name for arm in study.arms}:
        parser.error(f"There is no arm {min(unknown)}. There are: {', '.join(arm.name for arm in study.arms)}.")
    study = dataclasses.replace(study.only(args.arms) if args.arms else study, seeds=tuple(args.seeds or study.seeds))
    bench = Bench(args.out.resolve(), study, args.questions, tuple(args.gin_param))
    path = args.results or args.out / f"{args.study}.json"
    results: list[Result] = json.loads(path.read_text()) if path.exists() else []
    order = [arm.name for arm in STUDIES[args.study].arms]
    for result in run_study(bench, results, args.workers, args.pretraining_steps):
        results = sorted([*results, result], key=lambda result: (order.index(result["arm"]), result["seed"]))
        path.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
    print("\n\n".join(f"### {title}\n\n{table}" for title, table in tables(args.study, results).items()))


if __name__ == "__main__":
    main()
