"""What a page is made of, whatever its format."""

import bisect
import dataclasses
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

_LETTER = re.compile(r"[^\W_]")
_WORD = re.compile(r"[^\W_]+[+#]*")
_BAR = re.compile(r"(?<!\\)\|")
_TICKS = re.compile(r"^[ \t>]*(`+)", re.M)


class Place(NamedTuple):
    """From `offset` on, a block's text is from these lines, or this page, of the user's file. 0 is not known."""

    offset: int
    first: int = 0
    last: int = 0
    page: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Block:
    kind: Literal["heading", "label", "prose", "code", "table"]
    """A label, such as a term or a caption, names what follows it. Empty prose stands where something was left out."""
    text: str
    places: Sequence[Place] = ()
    depth: int = 0
    """A heading's level, or how many lists any other block is in."""
    marker: str = ""
    """The bullet or number, if the block opens an item."""
    head: str = ""
    foot: str = ""
    """With `head`, what stands around each part of the text: a table's column names, or the fences of code."""
    gap: str = "\n\n"
    """What parts it from the block before."""

    def place(self, offset: int) -> Place:
        after = bisect.bisect_right(self.places, offset, key=operator.attrgetter("offset"))
        return self.places[max(after - 1, 0)] if self.places else Place(0)

    def __str__(self) -> str:
        return f"{self.marker}{self.head}{self.text}{self.foot}"


def code(text: str, language: str = "", places: Sequence[Place] = ()) -> Block:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in _TICKS.findall(text))])
    return Block("code", text, places, head=f"{fence}{language}\n", foot=f"\n{fence}")


def table(rows: Sequence[Sequence[str]], places: Sequence[Place]) -> Block:
    """The first row names the columns. Each row has a place, whose offset is worked out here."""
    header, *lines = (
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in rows
    )
    offset, own = 0, []
    for line, place in zip(lines, places[1:], strict=True):
        own.append(place._replace(offset=offset))
        offset += len(line) + 1
    own[0] = own[0]._replace(first=places[0].first or own[0].first)
    return Block("table", "\n".join(lines), own, head=f"{header}\n{'| --- ' * len(rows[0])}|\n")


def cells(row: str) -> list[str]:
    return [cell.strip().replace(r"\|", "|") for cell in _BAR.split(row.strip().removeprefix("|").removesuffix("|"))]


def says_something(text: str) -> bool:
    return _LETTER.search(text) is not None


def name_key(name: str) -> str:
    """The same for `getting-started` and "Getting Started"."""
    return " ".join(_WORD.findall(name.casefold()))


def sections(title: str, blocks: Iterable[Block]) -> Iterator[tuple[str, list[Block]]]:
    """The blocks under each heading, with the path to it. A heading with nothing at all under it becomes text."""
    path: list[Block] = []
    under: list[Block] = []
    for block in (*blocks, Block("heading", "")):
        if block.kind != "heading":
            under.append(block)
            continue
        if path and not under and block.depth <= path[-1].depth:
            under = [dataclasses.replace(path[-1], kind="prose", depth=0)]
        if under := [one for one in under if one.text]:
            yield _path(title, path), under
        path, under = [*(above for above in path if above.depth < block.depth), block], []


def _path(title: str, headings: Sequence[Block]) -> str:
    names = title.split(" > ")
    for heading in headings:
        if name_key(heading.text) not in ("", name_key(names[-1])):
            names.append(heading.text)
    return " > ".join(filter(None, names))
