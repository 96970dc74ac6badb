"""Paths to files, and files to lines."""

import collections
import contextlib
import dataclasses
import glob
import gzip
import hashlib
import importlib
import io
import itertools
import json
import os
import pathlib
import zlib
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

from etils import epath

from ring_jax.console import doing
from ring_jax.errors import RingError, require
from ring_jax.files.storage import is_remote

MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
PAGE_READERS = {
    **dict.fromkeys((*MARKDOWN_SUFFIXES, ".mdx"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **{".txt": "text", ".rst": "rst", ".pdf": "pdf", ".docx": "docx", ".ipynb": "notebook"},
    **{".xlsx": "xlsx", ".pptx": "pptx"},
}
"""The module in `pages` that reads each file that is one document."""
SUFFIXES = (*TABLE_SUFFIXES, *PAGE_READERS)

MAX_ROW_BYTES = 2**27
"""For a line, a cell or a text file."""
_HIDDEN = (".", "~$", "__MACOSX")


class LongLine(RingError):
    """A line is over the limit for a row."""


class NotText(RingError):
    """It is not UTF-8. No other encoding is guessed at."""


class MissingExtra(RingError):
    """A library is missing, which is no fault of the file's."""


class NoDocument(RingError):
    """In a folder, such a file is skipped."""

    def __init__(self, file: "File", reason: str) -> None:
        super().__init__(f"{file} is a file {reason}.")
        self.reason = reason


@dataclasses.dataclass(frozen=True)
class File:
    path: epath.Path
    name: str
    """Relative to the folder or the glob that it was found by."""

    def __post_init__(self) -> None:
        # Bytes that are not UTF-8 cannot be stored as text, so they are spelled out.
        object.__setattr__(self, "name", os.fsencode(self.name).decode(errors="backslashreplace"))

    def __str__(self) -> str:
        return os.fsencode(self.path).decode(errors="backslashreplace")

    @property
    def _is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @property
    def unpacked(self) -> pathlib.PurePosixPath:
        """The name without any .gz."""
        return pathlib.PurePosixPath(self.name[:-3] if self._is_gzipped else self.name)

    @property
    def suffix(self) -> str:
        return self.unpacked.suffix.lower()

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as stream:
                yield gzip.open(stream) if self._is_gzipped else stream  # noqa: SIM115
        except (OSError, EOFError, zlib.error) as error:
            raise RingError(f"Cannot read {self}: {error}") from None

    def _length(self) -> int:
        return self.path.stat().length

    def lines(self, limit: int | None = None) -> Iterator[str]:
        """Lines that end in a plain newline, whatever the file's own line ending."""
        limit = limit or MAX_ROW_BYTES
        with self.open() as stream, doing(f"reading {self.name}", self._length() / 1024, "KiB") as work:
            stored = getattr(stream, "fileobj", stream)  # The length is that of the file as it is stored.
            # Latin-1 gives each byte a character, so this splits lines and leaves decoding to each line.
            raw = io.TextIOWrapper(stream, "latin-1")
            for number, line in enumerate(iter(lambda: raw.readline(limit + 1), ""), 1):
                if work.total and not number % 64:
                    work.done = stored.tell() / 1024
                if len(line) > limit:
                    raise LongLine(f"{self}, line {number} is over the limit of {limit >> 20} MiB. Split it up.")
                try:
                    text = line.encode("latin-1").decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise NotText(f"{self}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
                if "\0" in text:
                    raise NotText(f"{self}, line {number} has a NUL byte, as UTF-16 does. Save it as UTF-8, with none.")
                yield text.removesuffix("\n") + "\n"

    def text(self, limit: int | None = None, advice: str = "Split it up.") -> str:
        self._require_within(limit or MAX_ROW_BYTES, advice)
        return "".join(self.lines(limit))

    def data(self) -> bytes:
        self._require_within(MAX_ROW_BYTES, "Split it up.")
        with self.open() as stream:
            return stream.read()

    def _require_within(self, limit: int, advice: str) -> None:
        """The size is counted first, so that a file over the limit is never held."""
        with self.open() as stream:
            sizes = itertools.accumulate(map(len, iter(lambda: stream.read(1 << 20), b"")))
            require(all(size <= limit for size in sizes), f"{self} is over the limit of {limit >> 20:,} MiB. {advice}")


def pattern_root(path: epath.PathLike) -> epath.Path | None:
    """The folder that a glob starts from. None for a plain path, even one with brackets in its name."""
    if not glob.has_magic(os.fspath(path)) or epath.Path(path).exists():
        return None
    # A folder that exists is meant as it is spelled.
    root = next(folder for folder in epath.Path(path).parents if not glob.has_magic(str(folder)) or folder.is_dir())
    return root if glob.has_magic(str(epath.Path(path).relative_to(root))) else None


def visible(path: epath.PathLike) -> list[File] | None:
    """The files of a folder or a glob, in order. None for a single file.

    A link is not followed to a folder that is read anyway, or that lies around `path`.
    """
    if root := pattern_root(path):
        parts = epath.Path(path).relative_to(root).parts
        require(all(part == "**" for part in parts if "**" in part), f"In {path}, give ** a place of its own: **/*.md")
        system = epath.backend.fsspec_backend.fs(path)
        prefix = system._strip_protocol(os.fspath(root)).rstrip("/") + "/"
        pattern = glob.escape(prefix) + "/".join(parts) + ("/" if os.fspath(path).endswith("/") else "")
        found = [name.removeprefix(prefix) for name in system.glob(pattern) if name.startswith(prefix)]
        require(found, f"Nothing matches {path}. Check the pattern.")
        shown = (name for name in found if not any(part.startswith(_HIDDEN) for part in name.split("/")))
        return _walk(root, shown)
    require(epath.Path(path).exists(), f"{path} does not exist. Check the path.")
    return _walk(epath.Path(path), [""]) if epath.Path(path).is_dir() else None


def _walk(root: epath.Path, names: Iterable[str]) -> list[File]:
    found: dict[str, File] = {}
    checks_links = not is_remote(root)
    seen = {*pathlib.Path(root).resolve().parents} if checks_links else set()
    pending = collections.deque(names)
    while pending:
        path = root / (name := pending.pop())
        if not path.is_dir():
            found[name] = File(path, name)
        elif (real := pathlib.Path(path).resolve() if checks_links else None) not in seen:
            seen |= {real} if real else set()
            for child in _children(path):
                # Links wait until last, so that a folder goes by its own name.
                is_link = checks_links and os.path.islink(path / child)
                (pending.appendleft if is_link else pending.append)(f"{name}/{child}".lstrip("/"))
    return [found[name] for name in sorted(found, key=lambda name: name.split("/"))]


def _children(folder: epath.Path) -> list[str]:
    try:
        return sorted(child.name for child in folder.iterdir() if not child.name.startswith(_HIDDEN))
    except OSError as error:
        raise RingError(f"Cannot read {folder}: {error}") from None


def alone(path: epath.PathLike) -> File:
    return File(epath.Path(path), epath.Path(path).name)


def list_files(path: epath.PathLike, suffixes: Collection[str]) -> list[File]:
    """The file itself, or the visible files of those kinds that a folder or a glob holds."""
    if (found := visible(path)) is None:
        return [alone(path)]
    files = [file for file in found if file.suffix in suffixes]
    require(files, f"{path} holds no file that ends in {', '.join(suffixes)}.")
    return files


def checksum(listed: File | list[File]) -> str:
    """The SHA-256 of a file, or of the relative names and contents of a folder's files."""
    if isinstance(listed, File):
        return _file_checksum(listed.path)
    return hashlib.sha256(json.dumps([(file.name, _file_checksum(file.path)) for file in listed]).encode()).hexdigest()


def _file_checksum(file: epath.Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise RingError(f"Cannot read {file}: {error}") from None


def import_extra(name: str, file: File) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtra(
            f"{file} needs an extra to be read ({error}). Install it with: pip install '.[documents]'"
        ) from None
