"""A PDF has lines and no structure, so headings, paragraphs, lists, code and tables are told by how they are set."""

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import pypdfium2

from ring_jax.console import warn
from ring_jax.corpus.readers.files import File, NoDocument
from ring_jax.corpus.readers.pages.page import Page
from ring_jax.corpus.readers.pages.pdf_lines import MARKER, Line, lines_of, without_furniture
from ring_jax.corpus.readers.pages.pdf_order import in_reading_order
from ring_jax.corpus.readers.pages.pdf_tables import tables
from ring_jax.corpus.readers.pages.pdf_words import HYPHEN
from ring_jax.corpus.text import blocks
from ring_jax.corpus.text.blocks import Block, Place, name_key, says_something
from ring_jax.corpus.text.words import is_unspaced
from ring_jax.errors import RingError

_LARGER, _LONGEST_HEADING, _FEWEST_CHARACTERS = 1.15, 150, 20
_LONGEST_STAMP, _MOST_OF_A_PAGE = 200, 0.6
_FINISHED = re.compile(r"""[.!?:。！？：]["'”’)\]]*(?:\d{0,2}| \[\w{1,3}\])$""")
_CONTENTS = re.compile(r"(?:\. ?){5,}\s*(?=[\divx])(\d{0,6})[\divx, ]*$")
_SECTION_NUMBER = re.compile(r"^\s*(?:(?:chapter|part|appendix) \w+|[A-Z]?[\d.]+|[A-Z])\.?\s+", re.I)
_MOST_PAGES_WITH_NO_COVER = 5
_NO_TITLE = re.compile(r"untitled|unknown|^microsoft |\.\w{3,4}$|^\(.*\)$", re.I)
_LONE = re.compile(r"[\d., ]{1,12}")  # The number of a footnote or a clause.
_COMPOUND = re.compile(r"(?<!\w)\w+-\w+")
_BROKEN = re.compile(rf"(?<!\w)(\w*){HYPHEN}(\w*)")


def read(file: File) -> Page:
    if b"%PDF" not in (data := file.data())[:1024]:
        raise NoDocument(file, "with a name that ends in .pdf, and no PDF inside")
    try:
        with contextlib.closing(pypdfium2.PdfDocument(data)) as pdf:
            pdf.init_forms()
            pages, scanned, stamped = [], [], []
            for number, page in enumerate(pdf, 1):
                with contextlib.closing(page):
                    pages.append(in_reading_order(lines_of(page, number, pdf.formenv and pdf.formenv.raw)))
                    length = len("".join(line.text for line in pages[-1]))
                    share = _share_in_pictures(page) if length < _LONGEST_STAMP else 0
                    if share and length < _FEWEST_CHARACTERS:
                        scanned.append(number)
                    if share > _MOST_OF_A_PAGE or number in scanned[-1:]:
                        stamped.append(number)
            title, outline = " ".join(pdf.get_metadata_value("Title").split()), _outline(pdf)
    except (pypdfium2.PdfiumError, UnicodeError) as error:
        raise RingError(f"Cannot read {file} as PDF: {error} Save it again, with no password.") from None
    if not any(lines for number, lines in enumerate(pages, 1) if number not in scanned):
        raise NoDocument(file, "with no text, as if scanned. Run OCR on it first, such as with ocrmypdf")
    if stamped:
        listed = ", ".join([*map(str, stamped[:10]), *(["..."] if stamped[10:] else [])])
        warn(f"{file}: some pages are pictures with little or no text ({listed}). If they are scans, run OCR first.")
    sizes = collections.Counter[float]()
    for line in itertools.chain(*pages):
        sizes[line.size] += len(line.text)
    [(body_size, _)] = sizes.most_common(1)
    lines = [*_without_contents(without_furniture(pages, body_size), len(pages))]
    found = [*_Layout.of(lines, body_size).blocks(lines)]
    return _with_headings(found, outline, "" if _NO_TITLE.search(title) else title, len(pages))


def _share_in_pictures(page: pypdfium2.PdfPage) -> float:
    boxes = (picture.get_bounds() for picture in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    return sum((right - left) * (top - bottom) for left, bottom, right, top in boxes) / max(
        math.prod(page.get_size()), 1
    )


def _without_contents(lines: Sequence[Line], pages: int) -> Iterator[Line]:
    """A table of contents has dots that lead to page numbers. Its chapters may have only the number.

    A list of prices or telephones has dots too, but its numbers are no pages of the file.
    """
    for _, of_page in itertools.groupby(lines, lambda line: line.page):
        own = [*of_page]
        dotted = {id(line): int(found[1] or 0) for line in own if (found := _CONTENTS.search(line.text[-200:]))}
        is_contents = 2 * sum(number <= pages for number in dotted.values()) > len(dotted)
        rest = [line for line in own if not (is_contents and id(line) in dotted)]
        yield from (line for line in rest if 2 * len(rest) > len(own) or not line.cells[-1].isdigit())


def _outline(pdf: pypdfium2.PdfDocument) -> dict[tuple[int, str], int]:
    """The level of each bookmark, by its page and name."""
    marks = ((mark, mark.get_dest()) for mark in pdf.get_toc())
    return {((to.get_index() or 0) + 1, _unnumbered(mark.get_title())): mark.level + 1 for mark, to in marks if to}


def _unnumbered(heading: str) -> str:
    return name_key(_SECTION_NUMBER.sub("", heading))


def _with_headings(found: list[Block], outline: dict[tuple[int, str], int], title: str, pages: int) -> Page:
    """Sizes are a poor guide to what stands under what, so bookmarks decide where there are some."""

    def level(block: Block) -> int | None:
        is_short = block.kind != "code" and len(block.text) <= _LONGEST_HEADING
        return outline.get((block.place(0).page, _unnumbered(block.marker + block.text))) if is_short else None

    headings = [block for block in found if block.kind == "heading"]
    top = min((block.depth for block in headings), default=0)
    largest = [block for block in headings if block.depth == top]
    cover = largest[0] if len({block.text for block in largest}) == 1 and largest[0].place(0).page == 1 else None
    is_outlined = 2 * sum(map(bool, map(level, found))) > len(outline)
    inner = {block.depth for block in headings if block.place(0).page > 1 or pages <= _MOST_PAGES_WITH_NO_COVER}
    kept = []
    for block in found:
        if cover and block in largest:
            continue
        if is_outlined and (depth := level(block)):
            block = Block("heading", block.marker + block.text, block.places, depth + 1)
        elif block.kind == "heading" and (is_outlined or block.depth not in inner):
            block = Block("label", block.text, block.places)
        kept.append(block)
        if block.kind == "heading" and len(block.text.split()) <= 3:  # Such as "Contents", whose lines are left out.
            kept.append(Block("prose", ""))
    return Page(kept, cover.text if cover else "", title)


@dataclasses.dataclass(frozen=True)
class _Layout:
    body_size: float
    heading_sizes: list[float]
    pitch: float
    """From one line of a paragraph to the next, in font sizes."""
    compounds: set[str]
    has_prose: bool
    """Whether a fixed-width font stands out, and so means code."""

    @classmethod
    def of(cls, lines: Sequence[Line], body_size: float) -> "_Layout":
        # A line that ends no sentence is most likely followed by one of the same paragraph.
        pitches = collections.Counter(
            round((above.baseline - line.baseline) / line.size, 1)
            for above, line in itertools.pairwise(lines)
            if above.size == line.size == body_size and above.baseline > line.baseline and not _is_finished(above)
        )
        return cls(
            body_size,
            sorted({line.size for line in lines if line.size > _LARGER * body_size}, reverse=True),
            pitches.most_common(1)[0][0] if pitches else 1.2,
            {word.lower() for line in lines for word in _COMPOUND.findall(line.text)},
            5 * sum(line.is_code for line in lines) < 4 * len(lines),
        )

    def blocks(self, lines: Sequence[Line]) -> Iterator[Block]:
        for rows, is_table in tables(lines):
            if is_table:
                yield blocks.table([row.cells for row in rows], [Place(0, page=row.page) for row in rows])
            else:
                yield from filter(lambda block: says_something(block.text), map(self._block, self._paragraphs(rows)))

    def _paragraphs(self, lines: Sequence[Line]) -> list[list[Line]]:
        paragraphs: list[list[Line]] = []
        for line in lines:
            # Footnotes stand between the two halves of a paragraph that runs on to the next page.
            turned = paragraphs and paragraphs[-1][-1].page < line.page
            earlier = (one for one in reversed(paragraphs[-20:]) if not turned or one[-1].size > 0.95 * line.size)
            if (last := next(earlier, None)) and self._continues(last, line):
                last.append(line)
            else:
                paragraphs.append([line])
        return paragraphs

    def _continues(self, paragraph: Sequence[Line], line: Line) -> bool:
        above = paragraph[-1]
        drop = (above.baseline - line.baseline) / line.size
        is_beside = above.page == line.page and drop > -1  # Or it is in the next column, or on the next page.
        if above.text.endswith(HYPHEN):
            return True
        if _CONTENTS.search(above.text[-200:]):  # Or its number would run into the next name.
            return False
        if self.has_prose and (paragraph[0].is_code or line.is_code):
            is_wrapped = is_beside and drop < 1.15 * self.pitch and not _is_finished(above) and len(above.text) > 50
            return line.is_code if paragraph[0].is_code else is_wrapped
        if abs(above.size - line.size) > 0.1 * line.size:
            return False
        if line.size in self.heading_sizes:
            return is_beside and drop < 1.3 * self.pitch
        marker = MARKER.match(line.text)
        if marker and (marker["bullet"] or _is_finished(above) or MARKER.match(paragraph[0].text)):
            return False
        if not is_beside or line.text[0].islower():
            return not _is_finished(above) or (is_beside and drop < 1.15 * self.pitch)
        widest = max(line.right, *(one.right for one in paragraph[-3:]))
        had_room = above.right + line.size * (len(line.text.split()[0]) + 2) * 0.6 < widest
        return drop < 1.15 * self.pitch and not (had_room and _is_finished(above))

    def _block(self, lines: Sequence[Line]) -> Block:
        first, is_code = lines[0], self.has_prose and all(line.is_code for line in lines)
        marker = None if is_code or first.size in self.heading_sizes else MARKER.match(first.text)
        left = min(line.lefts[0] for line in lines)
        text, places = "", []
        for _, of_page in itertools.groupby(lines, lambda line: line.page):
            own = [*of_page]
            places.append(Place(len(text), page=own[0].page))
            for line in own:
                if is_code:
                    text += ("\n" if text else "") + " " * round((line.lefts[0] - left) / (0.6 * line.size)) + line.text
                else:
                    is_joined = (
                        not text
                        or text.endswith((HYPHEN, "/"))
                        or (is_unspaced(line.text[0]) and not text[-1].isascii())
                    )
                    text += ("" if is_joined else " ") + line.text[marker.end() if marker and line is first else 0 :]
        text = text.replace(HYPHEN, "-\n") if is_code else _BROKEN.sub(self._mended, text)
        if first.size in self.heading_sizes and len(text) <= _LONGEST_HEADING:
            return Block("heading", text, places, self.heading_sizes.index(first.size) + 1)
        if marker:
            return Block("prose", text, places, 1, "- " if marker["bullet"] else marker[0], gap="\n")
        if _LONE.fullmatch(text) or (is_code and len(text.split()) == 1):
            return Block("label", text, places)
        return blocks.code(text, places=places) if is_code else Block("prose", text, places)

    def _mended(self, broken: re.Match[str]) -> str:
        """A hyphen at the end of a line stays if the word is spelled with one elsewhere, or cannot be one word."""
        stays = f"{broken[1]}-{broken[2]}".lower() in self.compounds or not (
            broken[1].isalpha() and broken[2].islower()
        )
        return broken[1] + ("-" if stays else "") + broken[2]


def _is_finished(line: Line) -> bool:
    return _FINISHED.search(line.text[-8:]) is not None
