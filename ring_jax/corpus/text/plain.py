"""The blocks of plain text. Nothing in it is markup, so it stays as it was typed."""

import dataclasses
import re
from collections.abc import Iterator

from ring_jax.corpus.text.blocks import Block, Place
from ring_jax.corpus.text.quotes import code_blocks

_ROW = r"[^\n|]*+\|.*"
_TABLE = re.compile(rf"^(?P<head>{_ROW}\n(?=.*\|)(?=.*--)[ \t|:-]++\n)(?P<rows>{_ROW}(?:\n{_ROW})*+)", re.M)
_MARKER = r"[ \t]*+(?:[-*+•]|\d{1,2}[.)]) ++(?=\S)"
_LIST = re.compile(rf"^{_MARKER}.*\n{_MARKER}", re.M)
_PARAGRAPH = re.compile(rf"(?P<marker>^{_MARKER})?(?P<text>\S.*(?:\n(?!{_MARKER})[^\S\n]*+\S.*)*+)", re.M)
_HEADING = re.compile(r"#+ .*|.*\n(?:=+|-+|~+)")


def has_structure(text: str) -> bool:
    return "\n" in text and bool(code_blocks(text) or _LIST.search(text) or ("|" in text and _TABLE.search(text)))


def plain_blocks(text: str, line: int | None = None) -> Iterator[Block]:
    """`line` is that of the file on which the text starts."""
    seen = 0
    for start, block in _blocks(text):
        gap, whole = text[seen:start], str(block)
        seen, places = start + len(whole), []
        if line:
            first = line + gap.count("\n")
            line = first + whole.count("\n")
            offsets = [0, *(found.end() for found in re.finditer("\n", block.text))]
            places = [Place(offset, at, at) for at, offset in enumerate(offsets, first + block.head.count("\n"))]
            places[0] = places[0]._replace(first=first)
            places[-1] = places[-1]._replace(last=line)
        yield dataclasses.replace(block, places=places, gap=gap)


def _blocks(text: str) -> Iterator[tuple[int, Block]]:
    at = 0
    for found in code_blocks(text):
        yield from _between_code(text, at, found.start)
        (first, last), at = found.code, found.end
        yield found.start, Block("code", text[first:last], head=text[found.start : first], foot=text[last:at])
    yield from _between_code(text, at, len(text))


def _between_code(text: str, start: int, end: int) -> Iterator[tuple[int, Block]]:
    for found in _TABLE.finditer(text, start, end):
        yield from _paragraphs(text, start, found.start())
        yield found.start(), Block("table", found["rows"].rstrip(), head=found["head"])
        start = found.end()
    yield from _paragraphs(text, start, end)


def _paragraphs(text: str, start: int, end: int) -> Iterator[tuple[int, Block]]:
    for found in _PARAGRAPH.finditer(text, start, end):
        marker, words = found["marker"] or "", found["text"].rstrip()
        if marker:
            yield found.start(), Block("prose", words, depth=1 + marker[0].isspace(), marker=marker)
        else:
            yield found.start(), Block("label" if _HEADING.fullmatch(words) else "prose", words)
