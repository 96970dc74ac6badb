"""Blocks to memory units that can be understood alone.

Blocks are taken apart into atoms: sentences, rows and lines of code. Each is held to the one before it more or less
firmly, and a run that is too long for a unit is cut where the hold is weakest.
"""

import bisect
import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ring_jax.corpus.records import Document, Location, Unit
from ring_jax.corpus.text.blocks import Block, cells, says_something
from ring_jax.corpus.text.quotes import INLINE
from ring_jax.corpus.text.units import Measure, halves, require_room, sentence_spans, short_title, unit_lengths

# Holds, from the weakest. Each list that an atom is in adds `_ITEM`.
_PARAGRAPH, _FOLLOWS, _SENTENCE, _INTRODUCED, _ROW, _LINE, _BRACKET, _FRAGMENT, _ITEM = range(9)
_MOST_PARAGRAPHS_IN_STEP = 8
_SHORTEST_FRAGMENT = 16
_FILLED_LINE = re.compile(r"^.*\S", re.M)


class _Atom(NamedTuple):
    block: Block
    start: int
    end: int
    hold: int
    context: str = ""
    """What a unit that starts here must open with."""

    @property
    def text(self) -> str:
        return self.block.text[self.start : self.end]


Run = Sequence[_Atom]


class Cut(NamedTuple):
    unit: Unit
    length: int
    location: Location


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Of one section of a document."""

    document: Document
    title: str
    max_length: int
    measure: Measure

    def cut(self, blocks: Sequence[Block], sentences_per_unit: int) -> list[Cut]:
        runs = _with_remarks(_runs([*_atoms(blocks)], sentences_per_unit))
        cuts = self._cuts(runs)
        if all(cut.length <= self.max_length for cut in cuts):
            return cuts
        own = dataclasses.replace(self, title=short_title(self.title, self.max_length, self.measure))
        fitted = (
            [run] if cut.length <= self.max_length else own._parts(run) for run, cut in zip(runs, cuts, strict=True)
        )
        return own._cuts([*itertools.chain.from_iterable(fitted)])

    def _cuts(self, runs: Sequence[Run]) -> list[Cut]:
        units = [Unit(self.title, _text(run), self.document.id) for run in runs]
        locations = (_location(run, self.document.location) for run in runs)
        return [*map(Cut, units, unit_lengths(units, self.max_length, self.measure), locations)]

    def _fit(self, runs: Sequence[Run]) -> list[bool]:
        units = [Unit(self.title, _text(run)) for run in runs]
        return [length <= self.max_length for length in unit_lengths(units, self.max_length, self.measure)]

    def _parts(self, run: Run) -> Iterator[Run]:
        atoms = [*self._small(run)]

        @functools.lru_cache(8)
        def reach(start: int) -> int:
            """Where the longest run from `start` that fits would end."""

            def is_over(end: int) -> bool:
                return not self._fit([atoms[start:end]])[0]

            step, rest = 1, len(atoms) - start
            while step < rest and not is_over(start + min(2 * step, rest)):
                step = min(2 * step, rest)
            return (
                start + step + bisect.bisect(range(start + step + 1, start + min(2 * step, rest)), False, key=is_over)
            )

        def saves_something(cut: int) -> bool:
            """Whether what starts there would then be whole. If not, it may as well start in this part."""
            end = reach(cut)
            return end == len(atoms) or any(atom.hold <= atoms[cut].hold for atom in atoms[cut + 1 : end + 1])

        start = 0
        while (end := reach(start)) < len(atoms):
            cut = _weakest(atoms, start, end)
            while cut < end and not saves_something(cut):
                cut = _weakest(atoms, cut, end)
            yield atoms[start:cut]
            start = cut
        yield atoms[start:]

    def _small(self, atoms: Run) -> Iterator[_Atom]:
        """With each one that cannot be a unit by itself taken apart."""
        for atom, fits in zip(atoms, self._fit([[atom] for atom in atoms]), strict=True):
            block, text = atom.block, atom.text
            if fits:
                yield atom
            elif block.kind == "table":
                yield from self._small([*_spelled_out(atom)])
            elif (block.head or atom.context or block.marker) and len(text) <= _SHORTEST_FRAGMENT:
                bare = dataclasses.replace(block, head="", foot="", marker="")
                yield from self._small([atom._replace(block=bare, context="")])
            else:
                require_room(text, self.max_length, self.document.id)
                start = atom.end - len(text.lstrip())
                first, second = halves(text.lstrip(), ())
                hold = _ITEM * block.depth + _FRAGMENT
                both = (
                    atom._replace(start=start, end=start + len(first)),
                    atom._replace(start=atom.end - len(second), hold=hold),
                )
                yield from self._small([half for half in both if half.text])


def _atoms(blocks: Iterable[Block]) -> Iterator[_Atom]:
    before = None
    for block in blocks:
        inside, seen = _ITEM * block.depth, 0
        for start, end in _spans(block):
            if not seen:
                hold = _hold(before, block)
            elif block.kind != "code":
                hold = inside + {"table": _ROW, "label": _LINE}.get(block.kind, _SENTENCE)
            elif not says_something(block.text[start:end]):
                hold = inside + _BRACKET
            else:
                hold = inside + (_ROW if block.text.count("\n", seen, start) > 1 else _LINE)
            yield _Atom(block, start, end, hold)
            seen = end
        before = block if seen else before


def _spans(block: Block) -> list[tuple[int, int]]:
    text = block.text
    if block.kind in ("code", "table"):
        return [line.span() for line in _FILLED_LINE.finditer(text)]
    spans: list[tuple[int, int]] = []
    for start, end in sentence_spans(text) if says_something(text) else ():
        if spans and (not says_something(text[start:end]) or _cuts_code(text, spans[-1], end)):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _cuts_code(text: str, sentence: tuple[int, int], end: int) -> bool:
    start, cut = sentence
    return text.count("`", start, cut) % 2 == 1 and any(
        found.start() < cut < found.end() for found in INLINE.finditer(text, start, end + 80)
    )


def _hold(before: Block | None, block: Block) -> int:
    if before is None:
        return _PARAGRAPH
    inside = _ITEM * min(before.depth, block.depth)
    if block.marker and block.depth <= before.depth:
        return inside
    is_words = before.kind in ("prose", "label") and before.depth <= block.depth
    if block.marker or block.kind in ("code", "table"):
        return inside + (_INTRODUCED if is_words else _SENTENCE)
    if is_words and (before.kind == "label" or before.text.endswith((":", "："))):
        return inside + _INTRODUCED
    return inside + _FOLLOWS if block.depth else _PARAGRAPH


def _groups(atoms: Run, hold: int) -> list[Run]:
    """Cut wherever the hold is no firmer than this."""
    starts = [index for index, atom in enumerate(atoms) if not index or atom.hold <= hold]
    return [atoms[start:end] for start, end in itertools.pairwise([*starts, len(atoms)])]


def _runs(atoms: Run, size: int) -> Iterator[Run]:
    """Of up to `size` sentences, each with what it introduces. A paragraph joins the one before it only whole."""
    for paragraphs in _stretches(_groups(atoms, _PARAGRAPH)):
        held: list[Run] = []
        for paragraph in paragraphs:
            sentences = _groups(paragraph, _SENTENCE)
            for first in range(0, len(sentences), size):
                if held and len(held) + len(sentences[first : first + size]) > size:
                    yield [*itertools.chain(*held)]
                    held = []
                held += sentences[first : first + size]
        if held:
            yield [*itertools.chain(*held)]


def _with_remarks(runs: Iterable[Run]) -> list[Run]:
    """A lone sentence after code or a table is about it, as in "This starts the server", and so joins it."""
    joined: list[Run] = []
    for run in runs:
        if joined and len(run) == 1 and run[0].block.kind == "prose" and joined[-1][-1].block.kind in ("code", "table"):
            run = [*joined.pop(), *run]
        joined.append(run)
    return joined


def _stretches(paragraphs: Sequence[Run]) -> Iterator[Sequence[Run]]:
    """Their ends are chosen by the text there, so that an edit moves no cut outside its own stretch."""
    start = 0
    while len(paragraphs) - start > _MOST_PARAGRAPHS_IN_STEP:
        ends = range(start + 1, start + _MOST_PARAGRAPHS_IN_STEP + 1)
        end = min(ends, key=lambda end: _rank(paragraphs[end][0]))
        yield paragraphs[start:end]
        start = end
    yield paragraphs[start:]


def _weakest(atoms: Run, start: int, end: int) -> int:
    """Among equals near the end, the text chooses, so that cuts fall back into step after a row is added."""
    hold = min(atom.hold for atom in atoms[start + 1 : end + 1])
    cuts = [cut for cut in range(start + 1, end + 1) if atoms[cut].hold == hold]
    return min(reversed(cuts[2 * len(cuts) // 3 :]), key=lambda cut: _rank(atoms[cut]))


def _rank(atom: _Atom) -> int:
    return zlib.crc32(atom.text.encode(errors="replace"))


def _spelled_out(row: _Atom) -> Iterator[_Atom]:
    """A row that does not fit under its header, as a line `name: value` for each cell. Every part has the first."""
    table, context, hold = row.block, "", row.hold
    places, inside = [table.place(row.start)._replace(offset=0)], _ITEM * table.depth
    for name, value in itertools.zip_longest(cells(table.head.partition("\n")[0]), cells(row.text), fillvalue=""):
        cell = Block("prose", value, places, table.depth, head=name and f"{name}: ", gap="\n" if context else "\n\n")
        for start, end in sentence_spans(value):
            yield _Atom(cell, start, end, hold, context)
            hold = inside + _BRACKET
        if value:
            context, hold = context or f"{cell.head}{value[:80]}\n", inside + _LINE


def _text(run: Run) -> str:
    parts = [run[0].context]
    for _, group in itertools.groupby(run, lambda atom: id(atom.block)):
        atoms = [*group]
        block, start = atoms[0].block, atoms[0].start
        parts += [block.gap if len(parts) > 1 else "", block.marker if start == 0 else "", block.head]
        parts += [block.text[start : atoms[-1].end], block.foot]
    return "".join(parts).strip()


def _location(run: Run, whole: Location) -> Location:
    first, last = run[0].block.place(run[0].start), run[-1].block.place(run[-1].end - 1)
    lines = (first.first, last.last) if 0 < first.first <= last.last else whole.lines
    return Location(whole.file, lines, first.page or None, whole.url)
