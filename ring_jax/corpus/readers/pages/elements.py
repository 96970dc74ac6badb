"""HTML's elements as blocks. Markdown, reStructuredText and DOCX are turned into HTML first, so they come here too.

Their readers leave notes in attributes. `ring-line` is the line on which an element's text starts, `ring-fences` the
first and last line of code, `ring-source` what the file has in place of an element's text, and `ring-header` whether a
table has one.
"""

import dataclasses
import re

from ring_jax.corpus.readers.pages import tree
from ring_jax.corpus.readers.pages.source import Source
from ring_jax.corpus.readers.pages.tree import Element, classes, text_of
from ring_jax.corpus.text import blocks
from ring_jax.corpus.text.blocks import Block, Place, says_something
from ring_jax.corpus.text.words import is_unspaced

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_LABELS = {"dt", "summary", "caption", "legend"}
_CODE = {"code", "kbd", "tt", "samp"}
_APART = set(
    "address article aside blockquote body center dd details div dl fieldset figcaption figure footer form "  # noqa: SIM905
    "header hgroup hr main nav p section table td th tr".split()
)
_LANGUAGE = re.compile(r"\b(?:language|lang|highlight)-(?!default|none)([\w+#]+)")
_STYLED = re.compile(r"^\{\\(?:display|text)style (.*)\}$", re.S)
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\ufeff"))
_LAST_COUNTED_LINE = 2**16 - 2  # Of libxml2.
_LONGEST_REPEATED_CELL = 80


def blocks_of(element: Element, source: Source | None = None, *, is_the_file: bool = False) -> list[Block]:
    """With `is_the_file`, the parser's own line numbers are those of `source`."""
    return _Walk(source, is_the_file).through(element)


class _Walk:
    def __init__(self, source: Source | None, is_the_file: bool) -> None:
        self._source, self._is_the_file = source, is_the_file
        self._blocks: list[Block] = []
        self._parts: list[str] = []
        self._places: list[Place] = []
        self._objects: list[str] = []
        self._size = self._depth = 0
        self._space = self._marker = ""
        self._in_code = self._in_pre = self._in_cell = self._in_label = False

    def through(self, element: Element) -> list[Block]:
        self._children(element)
        self._end_paragraph()
        return self._blocks

    def _children(self, element: Element) -> None:
        self._add(element.text)
        for child in element:
            if isinstance(child.tag, str):
                self._element(child)
            elif self._source and self._is_the_file:
                self._source.find(child.text or "")  # Steps over a comment, which may hold the words that follow it.
            self._add(child.tail)

    def _element(self, element: Element) -> None:
        tag = element.tag
        self._follow(element)
        if words := tree.stands_for(element, in_cell=self._in_cell):
            self._space = " "
            self._word(" ".join(words.split()))
            self._space = " "
        elif tree.is_left_out(element):
            if not self._parts and not (self._blocks and self._blocks[-1].kind != "heading"):
                self._blocks.append(Block("prose", ""))
        elif self._in_pre:
            self._write("\n" if tag == "br" or (tag in _APART and not "".join(self._parts[-1:]).endswith("\n")) else "")
            self._children(element)
        elif tag == "br":
            self._space = "\n"
        elif written := element.get("ring-source"):
            self._add(text_of(element), written)
        elif tag in _HEADINGS and not (self._depth or self._in_cell):
            self._heading(element, _HEADINGS[tag])
        elif (
            tag in _LABELS or tag in _HEADINGS or self._is_a_question(element) or "admonition-title" in classes(element)
        ):
            self._label(element)
        elif tag == "pre":
            self._code(element)
        elif tag in ("ul", "ol", "li"):
            self._list(element)
        elif tag == "table" and tree.holds_data(element):
            self._table(element)
        elif tag == "dl" and (name := tree.described(element)):
            self._object(element, name)
        elif tag in _APART and not self._in_label:
            self._end_paragraph()
            self._children(element)
            self._end_paragraph()
        else:
            self._inline(element)

    def _is_a_question(self, element: Element) -> bool:
        """One that unfolds its answer."""
        return element.tag == "button" and not (self._in_label or self._parts or element.getparent().tag == "p")

    def _follow(self, element: Element) -> None:
        if self._source and self._is_the_file:
            if (element.sourceline or 0) <= _LAST_COUNTED_LINE:
                self._source.go_to(element.sourceline or 0)
        elif self._source and (line := element.get("ring-line", "")).isdecimal():
            self._source.go_to(int(line))

    def _inline(self, element: Element) -> None:
        """Only the marks that change the meaning are kept."""
        tag, opening, closing, was_in_code = element.tag, "", "", self._in_code
        if tag == "math" and element.get("alttext"):
            return self._add(_STYLED.sub(r"\1", element.get("alttext")))
        if tag in _CODE and not was_in_code and (text := text_of(element)):
            self._in_code = True
            opening, closing = ("`` ", " ``") if "`" in text else ("`", "`")
        elif tag in ("del", "s", "strike") and not was_in_code:
            opening = closing = "~~"
        elif tag == "sup" and re.fullmatch(r"[-−+]?\d+|[a-z]", text_of(element)):
            opening = "^"
        elif tag == "sup" and re.fullmatch(r"(?=.*[\d+−])[\w.,+−*/-]{1,12}", text_of(element)):
            opening, closing = "^(", ")"
        self._word(opening)
        self._children(element)
        self._write(closing)
        self._in_code = was_in_code
        return None

    def _add(self, text: str | None, written: str | None = None) -> None:
        for number, line in enumerate(text.split("\n") if text else ()):
            if self._in_pre:
                self._write("\n" if number else "")
                self._write(line, self._find(line) if line.strip() else None)
                continue
            if not self._space and (line[:1].isspace() or number):
                self._space = "\r" if number else " "
            if words := " ".join(line.translate(_INVISIBLE).split()):
                self._word(words, self._find(written or line))
                self._space = " " * line[-1].isspace()

    def _find(self, text: str) -> tuple[int, int]:
        return self._source.find(text) if self._source else (0, 0)

    def _word(self, text: str, lines: tuple[int, int] | None = None) -> None:
        if text:
            if self._parts and self._space == "\r":  # A wrapped line of Chinese goes on with no space.
                self._space = "" if is_unspaced(text[0]) and not self._parts[-1][-1].isascii() else " "
            self._write(self._space if self._parts else "")
            self._write(text, lines)
            self._space = ""

    def _write(self, text: str, lines: tuple[int, int] | None = None) -> None:
        if lines and (not self._places or self._places[-1][1:3] != lines):
            # A mark that opens the text is on the same line.
            mark = len(self._parts[-1]) if self._parts and self._parts[-1] in ("`", "`` ", "~~") else 0
            self._places.append(Place(self._size - mark, *lines))
        if text:
            self._parts.append(text)
            self._size += len(text)

    def _take(self) -> tuple[str, list[Place]]:
        taken = "".join(self._parts), self._places
        self._parts, self._places, self._size, self._space = [], [], 0, ""
        return taken

    def _end_paragraph(self) -> None:
        text, places = self._take()
        if says_something(text) or (text and self._in_cell):
            self._emit(Block("prose", text, places))

    def _emit(self, block: Block) -> None:
        marker, self._marker = self._marker if block.kind != "table" else "", ""
        before = self._blocks[-1] if self._blocks else block
        is_close = before.kind == "label" or (self._depth and (before.depth or before.kind == "prose"))
        self._blocks.append(
            dataclasses.replace(block, depth=self._depth, marker=marker, gap="\n" if is_close else "\n\n")
        )

    def _line(self, element: Element) -> tuple[str, list[Place]]:
        self._end_paragraph()
        was_in_label, self._in_label = self._in_label, True
        self._children(element)
        self._in_label = was_in_label
        return self._take()

    def _heading(self, element: Element, level: int) -> None:
        was_in_code, self._in_code = self._in_code, True  # A title has no backticks.
        text, places = self._line(element)
        self._in_code = was_in_code
        if says_something(name := " ".join(text.split()).removesuffix(" #").rstrip("¶ ")):
            self._blocks.append(Block("heading", name, places, level))

    def _label(self, element: Element) -> None:
        text, places = self._line(element)
        if says_something(text):
            self._emit(Block("label", text + (":" if text[-1].isalnum() or text[-1] == "`" else ""), places))

    def _object(self, element: Element, name: str) -> None:
        """What Sphinx says of a function or a class goes under its name."""
        self._end_paragraph()
        own = name.removeprefix(f"{self._objects[-1]}.") if self._objects else name
        self._objects.append(name)
        level = len(_HEADINGS) + len(self._objects)
        self._blocks.append(Block("heading", own, depth=level))
        self.through(element)
        self._blocks.append(Block("heading", "", depth=level))
        self._objects.pop()

    def _code(self, element: Element) -> None:
        self._end_paragraph()
        self._in_pre = True
        self._children(element)
        self._in_pre = False
        whole, places = self._take()
        if not (text := whole.lstrip("\n").rstrip()):
            return
        lost = len(whole) - len(whole.lstrip("\n"))
        places = [place._replace(offset=place.offset - lost) for place in places]
        if self._source and (fences := re.fullmatch(r"(\d+) (\d+)", element.get("ring-fences", ""))):
            places[0] = places[0]._replace(first=self._source.before + int(fences[1]))
            places[-1] = places[-1]._replace(last=self._source.before + int(fences[2]))
        near = (*element.findall("code"), element, *element.xpath("..|../.."))
        named = _LANGUAGE.search(" ".join(one.get("class", "") for one in near))
        language = element.get("ring-language", named[1] if named else "")
        self._emit(Block("prose", f"`{text}`", places) if self._in_cell else blocks.code(text, language, places))

    def _list(self, element: Element) -> None:
        self._end_paragraph()
        start = element.get("start", "")
        number, self._depth = int(start) if start.isdecimal() else 1, self._depth + 1
        self._add(None if element.tag == "li" else element.text)
        for item in [element] if element.tag == "li" else element:
            if item.tag == "li" and (item is element or not tree.is_left_out(item)):
                self._follow(item)
                number = int(value) if (value := item.get("value", "")).isdecimal() else number
                self._marker = "  " * (self._depth - 1) + (f"{number}. " if element.tag == "ol" else "- ")
                self._children(item)
                number += 1
            elif isinstance(item.tag, str):
                self._element(item)
            self._end_paragraph()
            self._marker = ""
            self._add(None if item is element else item.tail)
        self._end_paragraph()
        self._depth -= 1

    def _table(self, element: Element) -> None:
        self._end_paragraph()
        for caption in element.findall("caption"):
            self._element(caption)
        rows: list[list[str]] = []
        places: list[Place] = []
        spanning: dict[int, tuple[int, str]] = {}  # From a column to how many more rows a cell fills, and its text.
        has_values = element.find(".//td") is not None
        for row in element.iter("tr"):
            texts, place = self._row(row, spanning)
            is_head = row.getparent().tag == "thead" or (has_values and row.find("td") is None)
            if len(rows) == 1 and is_head and len(texts) == len(rows[0]):
                rows[0] = [" ".join(dict.fromkeys(names)) for names in zip(rows[0], texts, strict=True)]
            elif any(texts) or (texts and row.getparent().tag == "thead"):
                rows.append(texts)
                places.append(place)
        if len(rows) > 1 and tree.has_header(element):
            return self._emit(blocks.table(rows, places))
        self._depth += 1
        for (name, *values), place in zip(rows, places, strict=True):
            self._marker = "  " * (self._depth - 1) + "- "
            said = name.removesuffix(":"), "; ".join(filter(None, values))
            self._emit(Block("prose", ": ".join(filter(None, said)), [place]))
        self._depth -= 1
        return None

    def _row(self, row: Element, spanning: dict[int, tuple[int, str]]) -> tuple[list[str], Place]:
        texts = {column: text for column, (left, text) in spanning.items() if left > 0}
        spanning.update({column: (left - 1, text) for column, (left, text) in spanning.items()})
        self._follow(row)
        places: list[Place] = []
        column = 0
        for cell in row.iter("td", "th"):
            self._follow(cell)
            walk = _Walk(self._source, self._is_the_file)
            walk._in_cell = True
            inner = walk.through(cell)
            places += [place for block in inner for place in block.places]
            text = " ".join(map(str, inner))
            for repeat in range(tree.span(cell, "colspan")):
                while column in texts:
                    column += 1
                repeated = text if len(text) <= _LONGEST_REPEATED_CELL else ""
                texts[column], spanning[column] = (
                    repeated if repeat else text,
                    (tree.span(cell, "rowspan") - 1, repeated),
                )
        first, last = min((one.first for one in places), default=0), max((one.last for one in places), default=0)
        return [texts.get(column, "") for column in range(max(texts, default=-1) + 1)], Place(0, first, last)
