"""Which of a folder's files are documents, and an account of those that are not."""

import codecs
import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable

from ring_jax.console import warn
from ring_jax.corpus.readers import fields, files, formats
from ring_jax.corpus.readers.fields import Mapped
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.formats import NoHeader, Row
from ring_jax.errors import RingError
from ring_jax.files.storage import is_remote

UNKNOWN_FORMAT, EMPTY, _FOR_TOOLS = "in no known format", "with no text", "as meant for a tool"
_OF_TOOLS = re.compile(r"(?:^|/)(?:(?:node_modules|_static|_sources|_modules)/|(?:robots|CMakeLists)\.txt$)")
_OF_PIP = re.compile(r"(?:^|[/_-])(?:requirements|constraints)(?:[/._-][^/]*)?\.txt$")
_PIP_LINE = re.compile(r"\s*(?:#.*|--?[a-z].*|\S+://\S+|[\w.\[\],-]+\s*(?:[<>=!~;@#].*)?)?\s*")
_LARGE = 2**17


@dataclasses.dataclass
class Skipped:
    """Filled while a corpus is read."""

    skipped_files: list[str] = dataclasses.field(default_factory=list)
    skip_reasons: list[str] = dataclasses.field(default_factory=list)

    @property
    def unreadable(self) -> list[str]:
        """Those that may hold documents, for all that can be told."""
        return [
            name
            for name, why in zip(self.skipped_files, self.skip_reasons, strict=True)
            if why not in (EMPTY, _FOR_TOOLS)
        ]

    def add(self, file: File, reason: str) -> None:
        self.skipped_files.append(file.name)
        self.skip_reasons.append(reason)

    def add_unreadable(self, file: File, reason: str) -> None:
        """A large one was more likely meant to be read."""
        self.add(file, reason)
        if file.path.stat().length > _LARGE:
            warn(f"{file} is skipped, {reason}.")

    def warn_if_most(self, total: int, folder: object) -> None:
        if 2 * len(self.skipped_files) > total:
            warn(f"{len(self.skipped_files):,} of the {total:,} files in {folder} are skipped. The report lists them.")


def why_skipped(file: File) -> str | None:
    """As far as can be told without parsing it."""
    if file.suffix not in files.SUFFIXES:
        return UNKNOWN_FORMAT
    if not is_remote(file.path) and not os.path.isfile(file.path):
        return "as broken links or special files"
    if _OF_TOOLS.search(file.name) or (_OF_PIP.search(file.name) and _is_for_pip(file)):
        return _FOR_TOOLS
    return None


def _is_for_pip(file: File) -> bool:
    """In PowerShell, `pip freeze >` writes UTF-16."""
    data = file.data()
    text = data.decode("utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig", "replace")
    return all(map(_PIP_LINE.fullmatch, text.splitlines()))


def require_text(file: File) -> None:
    """Rows are read one at a time, so this finds a wrong byte before any of the file's has been taken."""
    with contextlib.suppress(files.LongLine):
        collections.deque(file.lines(), 0)


def has_no_text(file: File, mapped: Mapped) -> bool:
    """Whether a table that could not be read is something else, such as a site's settings, and no broken corpus."""
    names = [*fields.columns((fields.TEXT,), mapped).values()] or [*fields.TEXT, "paragraphs"]
    try:
        return not any(_has_text(fields.unwrapped(formats.read_rows(file, names, names), names), names))
    except NoHeader:
        return True
    except RingError:
        if file.suffix not in files.JSON_SUFFIXES:
            return False
    field = re.compile(rf"""["']({"|".join(map(re.escape, names))})["']\s*:""".replace("_", ".").encode(), re.I)
    with file.open() as stream:
        return not field.search(stream.read(1 << 24).replace(b"\0", b""))


def _has_text(rows: Iterable[Row], names: Iterable[str]) -> Iterable[bool]:
    return (not isinstance(row.fields[name], dict) for row in rows for name in names if name in row.fields)
