"""A file that is one document, as its title and blocks."""

import pathlib

from ring_jax.corpus.readers.files import PAGE_READERS, File, import_extra
from ring_jax.corpus.readers.pages.page import Page
from ring_jax.corpus.records import Document, Location
from ring_jax.corpus.text.blocks import Block, name_key
from ring_jax.errors import RingError

_OF_THE_FOLDER = ("index", "readme")


def read_page(file: File) -> Document:
    try:
        # Imported only now, since several need the extra `documents`.
        page = import_extra(f"{__name__}.{PAGE_READERS[file.suffix]}", file).read(file)
    except RecursionError:
        raise RingError(f"{file} is nested too deeply to be read. Flatten it.") from None
    title, blocks = _titled(page, file.unpacked)
    # The folder is always named, so that adding a page of the same name elsewhere changes no title.
    folders = file.unpacked.parent.parts
    folders = folders[:-1] if folders and name_key(folders[-1]) == name_key(title) else folders
    title = " > ".join(filter(None, ("/".join(folders), title)))
    text = "".join(f"{block.gap}{block}" for block in blocks if block.text).strip()
    return Document(str(file.unpacked), title, text, Location(file.name, url=page.url), blocks)


def _titled(page: Page, path: pathlib.PurePosixPath) -> tuple[str, list[Block]]:
    """The page's own name, and its blocks without the heading that gave it."""
    headings = [block for block in page.blocks if block.kind == "heading"]
    is_index = name_key(path.stem) in _OF_THE_FOLDER
    # One of several is only a chapter.
    if headings and headings[0].depth == 1 and (is_index or sum(one.depth == 1 for one in headings) == 1):
        shorter, longer = sorted((headings[0].text, page.title), key=lambda name: len(name_key(name)))
        if not shorter or f" {name_key(shorter)} " in f" {name_key(longer)} ":
            return longer, [block for block in page.blocks if block is not headings[0]]
    return page.title or page.spare_title or (is_index and path.parent.name) or path.stem, page.blocks
