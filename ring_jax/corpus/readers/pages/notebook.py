"""Jupyter's notebooks: their Markdown, their code, and what that printed."""

import re
from collections.abc import Iterator
from typing import Any

import nbformat

from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages.markdown import markdown_blocks
from ring_jax.corpus.readers.pages.page import Page, without_embedded_data
from ring_jax.corpus.text.blocks import Block, code, says_something
from ring_jax.errors import RingError

LONGEST_OUTPUT = 1000
"""A longer one is data or a log."""
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_SHOWN_INSTEAD = re.compile(r"image/|application/.*(?:widget|javascript|plotly|bokeh|vega|holoviews|pdf)")
"""Editors add types of their own beside the text, and those hide nothing."""
_OBJECT = re.compile(r"\[?<.*>\]?")


def read(file: File) -> Page:
    text = file.text(advice="Clear its outputs.")
    try:
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        language = re.sub(r"[^\w+#-]", "", notebook.metadata.get("language_info", {}).get("name", ""))
        blocks = [block for cell in notebook.cells for block in _blocks(cell, language)]
        return Page(blocks, spare_title=_clean(str(notebook.metadata.get("title", ""))))
    except Exception as error:  # nbformat takes the layout on trust, and fails in many ways where it is wrong.
        cause = str(error).partition("\n")[0][:100]
        raise RingError(f"Cannot read {file} as a notebook ({cause}). Save it again from Jupyter.") from None


def _blocks(cell: Any, language: str) -> Iterator[Block]:
    source = _clean(cell.source)
    if cell.cell_type == "markdown":
        yield from markdown_blocks(source + "\n")
    elif cell.cell_type == "code" and source:
        yield code(source, language)
        for printed in map(_printed, cell.get("outputs", ())):
            if says_something(printed) and len(printed) <= LONGEST_OUTPUT and not _OBJECT.fullmatch(printed):
                yield code(printed, "output")


def _printed(output: Any) -> str:
    if output.output_type == "stream":
        return _clean(output.text) if output.name == "stdout" else ""
    data = output.get("data", {})
    return "" if any(map(_SHOWN_INSTEAD.match, data)) else _clean(data.get("text/plain", ""))


def _clean(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n")
    return _COLOUR.sub("", without_embedded_data(text)).strip("\n").rstrip()
