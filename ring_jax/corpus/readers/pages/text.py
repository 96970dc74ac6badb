"""A text file, whose first line may be a title."""

import dataclasses
import re
from collections.abc import Iterable

from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages.page import Page, without_embedded_data
from ring_jax.corpus.text.blocks import Block
from ring_jax.corpus.text.plain import plain_blocks

_OPENING_HEADING = re.compile(r"\s*# +(\S.*)\n")
_UNFINISHED = re.compile(r"\S+ \S+ \S+ \S*[^\W\d_],?\Z")


def read(file: File) -> Page:
    text = without_embedded_data(file.text())
    title, start = (heading[1].strip(), heading.end()) if (heading := _OPENING_HEADING.match(text)) else ("", 0)
    return Page(_rejoined(plain_blocks(text[start:], text.count("\n", 0, start) + 1)), title)


def _rejoined(blocks: Iterable[Block]) -> list[Block]:
    """A sentence may run over the end of a page, or over a blank line."""
    joined: list[Block] = []
    for block in blocks:
        before = joined[-1] if joined else None
        is_open = (
            before
            and before.kind == block.kind == "prose"
            and not block.marker
            and _UNFINISHED.search(before.text[-80:])
        )
        if before and is_open and ("\f" in block.gap or (block.text[0].islower() and block.gap.endswith("\n"))):
            places = [place._replace(offset=len(before.text) + 1 + place.offset) for place in block.places]
            joined[-1] = dataclasses.replace(
                before, text=f"{before.text}\n{block.text}", places=[*before.places, *places]
            )
        else:
            joined.append(block)
    return joined
