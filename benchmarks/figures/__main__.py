"""Rewrites the docs' tables and the README's chart from the JSON files beside this one.

    python -m benchmarks.figures
    python -m benchmarks.serving ... | python -m benchmarks.figures --record serving --hardware "2 AMD EPYC cores"

--record first stores a benchmark's output under a name. It keeps that figure's commands, unless given --command.
"""

import argparse
import sys

from benchmarks.figures import ROOT, Figure, filled
from benchmarks.figures.chart import chart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--record", metavar="NAME")
    parser.add_argument("--command", action="append")
    parser.add_argument("--hardware")
    args = parser.parse_args()
    if args.record:
        figure = Figure.parse(sys.stdin.read(), args.command or Figure.load(args.record).commands, args.hardware)
        if not (args.hardware and figure.tables):
            parser.error("--record needs --hardware, and a benchmark's output on standard input.")
        figure.save(args.record)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    (ROOT / "docs" / "results.svg").write_text(chart(), encoding="utf-8")


if __name__ == "__main__":
    main()
