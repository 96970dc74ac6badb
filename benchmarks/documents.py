"""Counts what is wrong with the units of folders of documents.

    python -m benchmarks.documents FOLDER... [--memory]

It looks only at the units and the files, so it does not share the readers' idea of what a page holds.
"""

import argparse
import collections
import html
import itertools
import pathlib
import re
import resource
import tempfile

from ring_jax.corpus import readers
from ring_jax.corpus.prepare import prepare
from ring_jax.corpus.readers.files import PAGE_READERS
from ring_jax.corpus.records import Location, Unit
from ring_jax.errors import RingError

COLUMNS = ["pages", "lost", "units", "half code", "doubled title", "no header", "markup only", "located", "wrong lines"]
_FENCE = re.compile(r"[\s>]*(?:(?:[-*+]|\d+\.) +)?(`{3,}|~~~(?!~))([^`]*)")
_MARKUP = re.compile(r"<!--.*?-->|</?[A-Za-z][^<>]*>|&#?\w+;|:::+\w*|\(\S+\)=|!\[.*?\]\(.*?\)|\{/\*.*?\*/\}", re.S)
_WORD = re.compile(r"[^\W\d_]+")


def faults(unit: Unit) -> dict[str, bool]:
    fence, outside, any_code = "", [], False
    for line in unit.content.split("\n"):
        found = _FENCE.fullmatch(line)
        if found and (not fence or (found[1].startswith(fence) and not found[2].strip())):
            fence, any_code = "" if fence else found[1], True
        elif not fence:
            outside.append(line.strip())
    has_rows = any(line.count("|") > 1 and "|" in (line[0], line[-1]) for line in outside)
    names = [re.findall(r"\w+", name.casefold()) for name in unit.title.split(" > ")]
    return {
        "half code": bool(fence),
        "doubled title": any(one == other for one, other in itertools.pairwise(names)),
        "no header": has_rows
        and not any(re.fullmatch(r"[|: -]*-[|: -]*", line) and "|" in line for line in outside[1:]),
        "markup only": not any_code and not re.search(r"\w", _MARKUP.sub("", unit.content)),
    }


def is_misplaced(unit: Unit, location: Location, lines: list[str]) -> bool:
    """Whether its lines lack a fifth of its words. A repeated header and a label such as "Warning" are not theirs."""
    first, last = location.lines or (0, 0)
    there = "".join(_WORD.findall(html.unescape(" ".join(lines[first - 1 : last])).casefold()))
    own = re.sub(r"(?m)^`{3,}.*|^\|.*\n\| --- .*|(?:Added in|Changed in|Deprecated since) version", "", unit.content)
    words = _WORD.findall(html.unescape(own).casefold())
    return 5 * sum(word not in there for word in words) > len(words)


def counted(folder: pathlib.Path) -> collections.Counter[str]:
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.suffix in PAGE_READERS.keys() - {".txt"})
    pages = {str(file) for file in files if not any(part.startswith(("_", ".")) for part in file.parts[:-1])}
    counts = collections.Counter(pages=len(pages), lost=len(pages))
    with tempfile.TemporaryDirectory() as out:
        try:
            documents = readers.read_documents(folder)
            data = prepare(documents, out)
        except RingError as error:
            raise SystemExit(str(error)) from None
        counts["lost"] = len(pages - set(data.catalog.ids))
        for _, units in itertools.groupby(data.units, lambda unit: unit.source):
            lines: list[str] = []
            for unit in units:
                location = data.catalog.location(unit) or Location()
                counts.update(faults(unit) | {"units": 1, "located": bool(location.lines or location.page)})
                if location.file and location.lines:
                    lines = lines or (folder / location.file).read_text(encoding="utf-8").split("\n")
                    counts["wrong lines"] += is_misplaced(unit, location, lines)
    return counts


def memory_per_mib() -> float:
    """In MB, from a Markdown file of 1 MiB to one of 3. Its blocks are tiny, which is the dearest kind."""
    part = "## Part {0}\n\nGate {0} is **old**. It opens\nat six.\n\n- oil\n- dry\n\n| a | b |\n|-|-|\n| {0} | c |\n\n"
    peaks = []
    for size in (1, 3):
        with tempfile.TemporaryDirectory() as folder:
            count = (size << 20) // len(part.format(10_000))
            (file := pathlib.Path(folder, "a.md")).write_text("".join(map(part.format, range(10_000, 10_000 + count))))
            prepare(readers.read_documents(file), f"{folder}/out")
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
    return (peaks[1] - peaks[0]) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=pathlib.Path)
    parser.add_argument("--memory", action="store_true", help="also measure Markdown's, on Linux")
    args = parser.parse_args()
    if args.memory:  # First, since a process knows only its highest peak.
        print(f"MB of memory for each further MiB of dense Markdown: {memory_per_mib():.0f}")
    print(f"| folder | {' | '.join(COLUMNS)} |\n" + "| --- " * (len(COLUMNS) + 1) + "|")
    for folder in args.folders:
        counts = counted(folder)
        print(f"| {folder.name} | {' | '.join(f'{counts[column]:,}' for column in COLUMNS)} |")


if __name__ == "__main__":
    main()
