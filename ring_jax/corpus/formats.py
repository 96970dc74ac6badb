"""Files to rows. What the rows mean is the business of `readers`."""

import csv
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from etils import epath

from ring_jax.errors import RingError, require

TEXT_SUFFIXES = (".txt", ".md", ".markdown")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
SUFFIXES = TABLE_SUFFIXES + TEXT_SUFFIXES

_HEADER_SEARCH_LINES = 20


@dataclasses.dataclass(frozen=True)
class Row:
    where: str  # For error messages: "corpus.csv, line 7".
    fields: dict[str, Any]


def make_row(where: str, value: object) -> Row:
    if not isinstance(value, Mapping):
        raise RingError(f"{where}: expected an object with named fields, but found {value!r:.40}.")
    return Row(where, {_column(name): field for name, field in value.items()})


def list_files(path: epath.PathLike, suffixes: Collection[str]) -> list[tuple[str, epath.Path]]:
    """The file itself, or a folder's visible files of those kinds, in order, each with its relative name."""
    root = epath.Path(path)
    require(root.exists(), f"{root} does not exist. Check the path.")
    if not root.is_dir():
        return [(root.name, root)]
    files = [(name, file) for name, file in _walk(root) if file.suffix.lower() in suffixes]
    require(files, f"{root} holds no file that ends in {', '.join(suffixes)}.")
    return files


def unread_files(path: epath.PathLike) -> list[str]:
    """The relative names of a folder's visible files that are in no known format."""
    files = _walk(epath.Path(path)) if epath.Path(path).is_dir() else ()
    return [name for name, file in files if file.suffix.lower() not in SUFFIXES]


def checksum(path: epath.PathLike) -> str:
    """The SHA-256 of a file, or of the relative names and contents of the files that a folder is read from."""
    if not epath.Path(path).is_dir():
        [(_, file)] = list_files(path, ())
        return _file_checksum(file)
    listing = [(name, _file_checksum(file)) for name, file in list_files(path, SUFFIXES)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def read_lines(file: epath.Path) -> Iterator[str]:
    """Lines that end in a plain newline, whatever the file's own line ending."""
    try:
        with file.open("rb") as stream:
            lines = (line for chunk in stream for line in chunk.splitlines())
            for number, line in enumerate(lines, 1):
                try:
                    yield line.decode("utf-8-sig") + "\n"
                except UnicodeDecodeError:
                    raise RingError(f"{file}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise RingError(f"Cannot read {file}: {error}") from None


def read_rows(file: epath.Path, required: Collection[str], known: Collection[str]) -> Iterator[Row]:
    """The rows of a structured file. A CSV header is recognised by one `required` column and the most `known` ones."""
    match file.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(file)
        case ".csv" | ".tsv":
            return _csv_rows(file, required, known)
        case ".parquet":
            return _parquet_rows(file)
    raise RingError(f"{file} is not in a known format. Use one of {', '.join(SUFFIXES)}.")


def _column(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def _walk(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path]]:
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.startswith((".", "~$", "__MACOSX")):
            continue
        if child.is_dir():
            yield from _walk(child, f"{prefix}{child.name}/")
        else:
            yield prefix + child.name, child


def _file_checksum(file: epath.Path) -> str:
    digest = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise RingError(f"Cannot read {file}: {error}") from None
    return digest.hexdigest()


def _json_rows(file: epath.Path) -> Iterator[Row]:
    """People use the suffixes .json and .jsonl for either layout, so the first line decides."""
    lines = ((number, line) for number, line in enumerate(read_lines(file), 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if _opens_json_document(first[1], file):
        value = _parse_json("".join(read_lines(file)), file, 1)
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield make_row(f"{file}, item {number}", item)
    else:
        for number, line in itertools.chain([first], lines):
            yield make_row(f"{file}, line {number}", _parse_json(line.rstrip(), file, number))


def _opens_json_document(line: str, file: epath.Path) -> bool:
    if line.lstrip().startswith("[") or line.strip() == "{":
        return True
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return file.suffix.lower() == ".json"
    return False


def _parse_json(text: str, file: epath.Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{file}, line {first_line + error.lineno - 1}"
        raise RingError(f"{where}: this is not valid JSON ({error.msg}: column {error.colno}).") from None


def _csv_rows(file: epath.Path, required: Collection[str], known: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole book.
    lines = read_lines(file)
    skipped, top = 0, []
    for line in lines:
        if line.strip():
            top = [line, *itertools.islice(lines, _HEADER_SEARCH_LINES)]
            break
        skipped += 1
    else:
        return
    start, separator, header = _find_header(file, top, required, known)
    skipped += start + 1
    reader = csv.reader(itertools.chain(top[start + 1 :], lines), delimiter=separator, strict=True)
    while True:
        where = f"{file}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RingError(f"{where}: broken quoting ({error}). Quote the cell and double the quotes in it.") from None
        if cells is None:
            return
        if not "".join(cells).strip() or [_column(cell) for cell in cells] == header:
            continue
        require(
            len(cells) >= len(header) - header.count("") and not "".join(cells[len(header) :]).strip(),
            f"{where}: found {len(cells)} cells under a header of {len(header)}. "
            f"Give every row all its cells, and quote a cell that holds {separator!r} or a line break.",
        )
        yield Row(where, dict(zip(header, cells, strict=False)))


def _find_header(
    file: epath.Path, lines: list[str], required: Collection[str], known: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's index among `lines`, its separator and its columns."""
    separators = "\t,;|" if file.suffix.lower() == ".tsv" else ",\t;|"
    readings = [
        (index, separator, [_column(cell) for cell in next(csv.reader([line], delimiter=separator), [])])
        for index, line in enumerate(lines)
        for separator in separators
    ]
    headers = [reading for reading in readings if any(name in required for name in reading[2])]
    require(headers, f"{file} needs a header row with a column named one of: {', '.join(required)}.")
    index, separator, header = max(headers, key=lambda reading: len(set(reading[2]).intersection(known)))
    for name in known:
        require(header.count(name) < 2, f"{file} has two columns named {name!r}. Remove or rename one.")
    return index, separator, header


def _parquet_rows(file: epath.Path) -> Iterator[Row]:
    # Imported here because it is slow to load and most corpora are not Parquet.
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=1024)
            for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
                yield make_row(f"{file}, row {number}", fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise RingError(f"Cannot read {file} as Parquet: {error}") from None
