"""PowerPoint's presentations: what each slide shows, under its title. Hidden slides and speakers' notes are not."""

import dataclasses
import html
from collections.abc import Iterator
from typing import Any

import pptx
from pptx.enum.shapes import PP_PLACEHOLDER

from ring_jax.console import warn
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import elements, office, tree
from ring_jax.corpus.readers.pages.page import Page
from ring_jax.corpus.text.blocks import Block, Place

_FURNITURE = (PP_PLACEHOLDER.DATE, PP_PLACEHOLDER.FOOTER, PP_PLACEHOLDER.SLIDE_NUMBER)
_BULLETED = (PP_PLACEHOLDER.BODY, PP_PLACEHOLDER.OBJECT)


def read(file: File) -> Page:
    found, unread, title = list[Block](), list[int](), ""
    with office.opened(file, "PowerPoint") as stream:
        for number, slide in enumerate(pptx.Presentation(stream).slides, 1):
            if slide.element.get("show") in ("0", "false"):
                continue
            heading = slide.shapes.title
            name = " ".join(heading.text_frame.text.split()) if heading is not None else ""
            if number == 1 and heading is not None and heading.placeholder_format.type == PP_PLACEHOLDER.CENTER_TITLE:
                title, name = name, ""
            markup = "".join(_markup(shape) for shape in _shapes(slide.shapes) if shape != heading)
            own = [Block("heading", name, depth=2), *elements.blocks_of(tree.parse(f"<body>{markup}"))]
            found += (dataclasses.replace(block, places=[Place(0, page=number)]) for block in own)
            if slide.element.xpath(".//*[local-name()='relIds' or local-name()='oMath' or local-name()='oleObj']"):
                unread.append(number)
    if unread:
        warn(
            f"{file}: SmartArt, equations and embedded objects are not read. See slides {', '.join(map(str, unread))}."
        )
    return Page(found, title)


def _shapes(shapes: Any) -> Iterator[Any]:
    """From the top, and then from the left."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        is_hidden = shape.element.xpath("./*/p:cNvPr[@hidden='1']")
        if not (is_hidden or (shape.is_placeholder and shape.placeholder_format.type in _FURNITURE)):
            yield from _shapes(shape.shapes) if hasattr(shape, "shapes") else [shape]


def _markup(shape: Any) -> str:
    if getattr(shape, "has_table", False):
        return _table([[cell.text for cell in row.cells] for row in shape.table.rows])
    if getattr(shape, "has_chart", False):
        tables = (
            [["", *plot.categories], *([one.name, *one.values] for one in plot.series)] for plot in shape.chart.plots
        )
        return "".join(map(_table, tables))
    paragraphs = [*map(_paragraph, shape.text_frame.paragraphs)] if shape.has_text_frame else []
    if len(paragraphs) > 1 and shape.is_placeholder and shape.placeholder_format.type in _BULLETED:
        tag = "ol" if shape.element.xpath(".//a:buAutoNum") else "ul"
        return f"<{tag}>{''.join(f'<li>{one}</li>' for one in paragraphs if one)}</{tag}>"
    return "".join(f"<p>{one}</p>" for one in paragraphs)


def _paragraph(paragraph: Any) -> str:
    def part(child: Any) -> str:
        is_raised = any(not x.startswith(("0", "-")) for x in child.xpath("./*/@baseline"))
        text = html.escape(child.text.replace("\v", " "))
        return f"<sup>{text}</sup>" if is_raised else text

    return "".join(map(part, paragraph._p.content_children))


def _table(rows: list[list[Any]]) -> str:
    def shown(cell: Any) -> str:
        return html.escape(f"{cell:.15g}" if isinstance(cell, float) else "" if cell is None else str(cell))

    return f"<table>{''.join('<tr>' + ''.join(f'<td>{shown(cell)}</td>' for cell in row) for row in rows)}</table>"
