"""The docs' figures. Each JSON file here holds what one benchmark printed, with its commands and hardware."""

import dataclasses
import itertools
import json
import pathlib
import re
from collections.abc import Sequence
from typing import Self

FOLDER = pathlib.Path(__file__).parent
ROOT = FOLDER.parents[1]
_PLACE = re.compile(r"(<!-- figure (?P<name>[\w-]+)(?: table (?P<table>\d+))? -->\n).*?(<!-- end -->)", re.S)

Table = list[list[str]]
"""Its first row is the header."""


@dataclasses.dataclass(frozen=True)
class Figure:
    commands: list[str]
    hardware: str
    tables: list[Table]

    @classmethod
    def parse(cls, output: str, commands: Sequence[str], hardware: str) -> Self:
        """A benchmark prints Markdown tables, and lines of `measure: value`, which make one more table."""
        lines, tables = output.splitlines(), []
        for is_table, rows in itertools.groupby(lines, lambda line: line.startswith("|")):
            if is_table:
                tables.append([[cell.strip() for cell in row[1:-1].split("|")] for row in rows if "| --- " not in row])
        single = [line.rsplit(": ", 1) for line in lines if ": " in line and not line.startswith("|")]
        return cls([*commands], hardware, tables + ([[["measure", ""], *single]] if single else []))

    @classmethod
    def load(cls, name: str) -> Self:
        return cls(**json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")))

    def save(self, name: str) -> None:
        text = json.dumps(vars(self), ensure_ascii=False, indent=1)
        rows = re.sub(
            r"(?m)^   \[\n(.*?)\n   \]",
            lambda row: f"   [{row[1].strip().replace(chr(10) + '   ', '')}]",
            text,
            flags=re.S,
        )
        (FOLDER / f"{name}.json").write_text(rows + "\n", encoding="utf-8")

    def markdown(self) -> str:
        commands = "\n".join(self.commands)
        return "\n".join([f"```sh\n{commands}\n```\n", f"On {self.hardware}:\n", *map(markdown, self.tables)])


def markdown(table: Table) -> str:
    header, *rows = table
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def filled(page: str) -> str:
    """`<!-- figure NAME -->` is followed by a whole figure, and `<!-- figure NAME table 2 -->` by one bare table."""

    def block(place: re.Match[str]) -> str:
        figure = Figure.load(place["name"])
        text = markdown(figure.tables[int(place["table"]) - 1]) if place["table"] else figure.markdown()
        return f"{place[1]}\n{text}\n{place[4]}"

    return _PLACE.sub(block, page)
