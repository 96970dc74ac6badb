"""Prints a comparison as a figure's table.

python -m benchmarks.figures.comparison comparison/results.json
"""

import argparse
import json
import pathlib
from typing import Any

from benchmarks.figures import Table, markdown
from ring_jax.comparison.methods import methods_named
from ring_jax.evaluation.intervals import Estimate

_MEASURES = {
    "evidence recall": ("evidence_recall", "evidence_recall_difference"),
    "HasAnswer": ("has_answer", "difference"),
    "F1": ("f1", "f1_difference"),
}


def table(results: dict[str, Any]) -> Table:
    paired = f"less {results['reference']}'s, paired"
    rows = [["method", *(heading for name in _MEASURES for heading in (name, paired)), "seconds an answer"]]
    for name, own in results["intervals"].items():
        cells = [str(Estimate(**own[key])) if key in own else "" for keys in _MEASURES.values() for key in keys]
        seconds = results["methods"][name].get("answer_seconds")
        rows.append([name, *cells, "" if seconds is None else f"{seconds:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=pathlib.Path)
    results = json.loads(parser.parse_args().results.read_text(encoding="utf-8"))
    if results["failed"]:
        parser.error(f"These methods failed, and would be missing from the table: {', '.join(results['failed'])}.")
    print(markdown(table(results)))
    whole, own = results["seconds"]["whole"], results["seconds"]["methods"]
    others = sum(own[name] for name in own.keys() - set(methods_named("default")))
    print(f"Minutes that the whole comparison took: {whole / 60:.1f}")
    print(f"Minutes without the methods that `default` leaves out: {(whole - others) / 60:.1f}")


if __name__ == "__main__":
    main()
