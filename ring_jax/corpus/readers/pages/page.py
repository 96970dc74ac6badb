"""What each format's reader returns."""

import io
import re
from collections.abc import Callable
from typing import NamedTuple

from ring_jax.corpus.readers.files import File, NotText
from ring_jax.corpus.text.blocks import Block
from ring_jax.errors import require

MAX_TREE_BYTES = 2**24
"""For a format whose library holds all of a file's markup as a tree."""
_EMBEDDED = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{64,}")


class Page(NamedTuple):
    blocks: list[Block]
    title: str = ""
    """What the file declares, such as in its front matter."""
    spare_title: str = ""
    """For a page whose headings give none."""
    url: str | None = None


def markup_of(file: File, limit: int, declared: Callable[[bytes], str | None] = lambda _: None) -> str:
    """Embedded data costs little, so it does not count. A file that is not UTF-8 may have `declared` what it is."""
    try:
        text = without_embedded_data(file.text())
    except NotText:
        if (encoding := declared(data := file.data())) in (None, "utf-8"):
            raise
        text = without_embedded_data(io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read())
    require(len(text) <= limit, f"{file} is over the limit of {limit >> 20} MiB. Split it up.")
    return text


def without_embedded_data(text: str) -> str:
    return _EMBEDDED.sub("...", text) if ";base64," in text else text
