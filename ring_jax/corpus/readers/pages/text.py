"""A text file, whose first line may be a title."""

import re

from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages.page import Page, without_embedded_data
from ring_jax.corpus.text.plain import plain_blocks

_OPENING_HEADING = re.compile(r"\s*# +(\S.*)\n")


def read(file: File) -> Page:
    text = without_embedded_data(file.text())
    title, start = (heading[1].strip(), heading.end()) if (heading := _OPENING_HEADING.match(text)) else ("", 0)
    return Page([*plain_blocks(text[start:], text.count("\n", 0, start) + 1)], title)
