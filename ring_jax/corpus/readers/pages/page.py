"""What each format's reader returns."""

import importlib
import re
from types import ModuleType
from typing import NamedTuple

from ring_jax.corpus.readers.files import File
from ring_jax.corpus.text.blocks import Block
from ring_jax.errors import RingError, require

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


def markup_of(file: File, limit: int) -> str:
    """Embedded data costs little, so it does not count."""
    text = without_embedded_data(file.text())
    require(len(text) <= limit, f"{file} is over the limit of {limit >> 20} MiB. Split it up.")
    return text


def without_embedded_data(text: str) -> str:
    return _EMBEDDED.sub("...", text) if ";base64," in text else text


def import_extra(name: str, file: File) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RingError(
            f"{file} needs an extra to be read ({error}). Install it with: pip install '.[documents]'"
        ) from None
