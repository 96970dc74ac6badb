"""Paths to files, and files to lines."""

import contextlib
import dataclasses
import glob
import gzip
import hashlib
import io
import itertools
import json
import os
import pathlib
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from etils import epath

from ring_jax.errors import RingError, require

MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SUFFIXES = TABLE_SUFFIXES + TEXT_SUFFIXES

MAX_ROW_BYTES = 2**27
"""For a line, a cell or a text file."""
_HIDDEN = (".", "~$", "__MACOSX")


class LongLine(RingError):
    """A line is over the limit for a row."""


@dataclasses.dataclass(frozen=True)
class File:
    path: epath.Path
    name: str
    """Relative to the folder or the glob that it was found by."""

    def __str__(self) -> str:
        return str(self.path)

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

    def lines(self, limit: int | None = None) -> Iterator[str]:
        """Lines that end in a plain newline, whatever the file's own line ending."""
        limit = limit or MAX_ROW_BYTES
        with self.open() as stream:
            # Latin-1 gives each byte a character, so this splits lines and leaves decoding to each line.
            raw = io.TextIOWrapper(stream, "latin-1")
            for number, line in enumerate(iter(lambda: raw.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise LongLine(f"{self}, line {number} is over the limit of {limit >> 20} MiB. Split it up.")
                try:
                    text = line.encode("latin-1").decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise RingError(f"{self}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
                if "\0" in text:
                    raise RingError(
                        f"{self}, line {number} has a NUL byte, as UTF-16 does. Save it as UTF-8, with none."
                    )
                yield text.removesuffix("\n") + "\n"

    def text(self, limit: int, advice: str) -> str:
        """The whole file. Its size is counted first, so that one over the limit is never held."""
        with self.open() as stream:
            sizes = itertools.accumulate(map(len, iter(lambda: stream.read(1 << 20), b"")))
            require(all(size <= limit for size in sizes), f"{self} is over the limit of {limit >> 20:,} MiB. {advice}")
        return "".join(self.lines(limit))


def pattern_root(path: epath.PathLike) -> epath.Path | None:
    """The folder that a glob starts from. None for a plain path, even one with brackets in its name."""
    if not glob.has_magic(os.fspath(path)) or epath.Path(path).exists():
        return None
    # A folder that exists is meant as it is spelled.
    root = next(folder for folder in epath.Path(path).parents if not glob.has_magic(str(folder)) or folder.is_dir())
    return root if glob.has_magic(str(epath.Path(path).relative_to(root))) else None


def _visible(path: epath.PathLike) -> list[File] | None:
    """The files of a folder or a glob, in order. None for a single file."""
    if root := pattern_root(path):
        parts = epath.Path(path).relative_to(root).parts
        require(all(part == "**" for part in parts if "**" in part), f"In {path}, give ** a place of its own: **/*.md")
        system = epath.backend.fsspec_backend.fs(path)
        prefix = system._strip_protocol(os.fspath(root)).rstrip("/") + "/"
        pattern = glob.escape(prefix) + "/".join(parts) + ("/" if os.fspath(path).endswith("/") else "")
        found = [name.removeprefix(prefix) for name in system.glob(pattern) if name.startswith(prefix)]
        require(found, f"Nothing matches {path}. Check the pattern.")
        shown = (name for name in found if not any(part.startswith(_HIDDEN) for part in name.split("/")))
        files = {file.name: file for name in shown for file in _walk(root / name, name)}
        return [files[name] for name in sorted(files, key=lambda name: name.split("/"))]
    require(epath.Path(path).exists(), f"{path} does not exist. Check the path.")
    return [*_walk(epath.Path(path), "")] if epath.Path(path).is_dir() else None


def _walk(path: epath.Path, name: str) -> Iterator[File]:
    if not path.is_dir():
        yield File(path, name)
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith(_HIDDEN):
            yield from _walk(child, f"{name}/{child.name}".lstrip("/"))


def list_files(path: epath.PathLike, suffixes: Collection[str]) -> list[File]:
    """The file itself, or the visible files of those kinds that a folder or a glob holds."""
    if (found := _visible(path)) is None:
        return [File(epath.Path(path), epath.Path(path).name)]
    files = [file for file in found if file.suffix in suffixes]
    require(files, f"{path} holds no file that ends in {', '.join(suffixes)}.")
    return files


def skipped_files(path: epath.PathLike) -> list[str]:
    """The relative names of the visible files that are in no known format."""
    return [file.name for file in _visible(path) or () if file.suffix not in SUFFIXES]


def checksum(path: epath.PathLike) -> str:
    """The SHA-256 of a file, or of the relative names and contents of the files that a folder is read from."""
    listing = [(file.name, _file_checksum(file.path)) for file in list_files(path, SUFFIXES)]
    if pattern_root(path) or epath.Path(path).is_dir():
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    return listing[0][1]


def _file_checksum(file: epath.Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise RingError(f"Cannot read {file}: {error}") from None
