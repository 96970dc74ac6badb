"""Files to rows. What the rows mean is the business of `readers`."""

import csv
import dataclasses
import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ring_jax.corpus.readers import files
from ring_jax.corpus.readers.files import File, LongLine, import_extra
from ring_jax.errors import RingError, require

MAX_JSON_BYTES = 2**30
"""For a file that is one JSON value, and so is read whole."""
MAX_NESTING = 100
_HEADER_SEARCH_LINES = 20


class NoHeader(RingError):
    """No line of a CSV file names the column that is needed."""


@dataclasses.dataclass(frozen=True)
class Row:
    where: str  # For error messages: "corpus.csv, line 7".
    fields: dict[str, Any]
    lines: tuple[int, int] | None = None


def make_row(where: str, value: object, lines: tuple[int, int] | None = None) -> Row:
    if not isinstance(value, Mapping):
        raise RingError(f"{where}: expected an object with named fields, but found {value!r:.40}.")
    return Row(where, {column(name): field for name, field in value.items()}, lines)


def read_rows(file: File, required: Collection[str], known: Collection[str]) -> Iterator[Row]:
    """The rows of a structured file. A CSV header is recognised by one `required` column and the most `known` ones."""
    match file.suffix:
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(file)
        case ".csv" | ".tsv":
            return _csv_rows(file, required, known)
        case ".xlsx":
            return _sheet_rows(file, required)
        case ".parquet":
            return _parquet_rows(file, known)
    raise RingError(f"{file} is not a table. Use one of {', '.join(files.TABLE_SUFFIXES + files.TEXT_SUFFIXES)}.")


def column(name: object) -> str:
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def _sheet_rows(file: File, required: Collection[str]) -> Iterator[Row]:
    """Of a workbook that has one sheet, or whose sheets all have the column."""
    for name, rows in import_extra("ring_jax.corpus.readers.pages.xlsx", file).sheets(file).items():
        top = itertools.islice(rows, _HEADER_SEARCH_LINES)
        if not (header := next((n for n in top if {*map(column, rows[n])} & {*required}), None)):
            raise NoHeader(f"{file}: the sheet {name!r} has no column named {' or '.join(required)}.")
        for number in (number for number in rows if number > header):
            yield make_row(
                f"{file}, {name}, row {number}", dict(zip(rows[header], rows[number], strict=True)), (number, number)
            )


def _json_rows(file: File) -> Iterator[Row]:
    """People use the suffixes .json and .jsonl for either layout, so the first line decides."""
    if _is_one_json_value(file):
        value = _parse_json(file.text(MAX_JSON_BYTES, "Save it as JSON Lines, an object a line."), file, 1)
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield make_row(f"{file}, item {number}", item)
        return
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield make_row(f"{file}, line {number}", _parse_json(line.rstrip(), file, number), (number, number))


def _is_one_json_value(file: File) -> bool:
    try:
        line = next(filter(str.strip, file.lines()), "{}")
        if line.lstrip().startswith("[") or line.strip() == "{":
            return True
        json.loads(line)
    except (LongLine, ValueError, RecursionError):
        return file.suffix == ".json"
    return False


def _parse_json(text: str, file: File, first_line: int) -> Any:
    too_deep = f"{file}, line {first_line}: this JSON is nested over the limit of {MAX_NESTING} levels. Flatten it."
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{file}, line {first_line + error.lineno - 1}"
        raise RingError(f"{where}: this is not valid JSON ({error.msg}: column {error.colno}).") from None
    except RecursionError:
        raise RingError(too_deep) from None
    except ValueError:
        raise RingError(f"{file}, line {first_line}: a number is too long. Put it in quotes.") from None
    level = [value] if text.count("[") + text.count("{") > MAX_NESTING else []
    for _ in range(MAX_NESTING if level else 0):
        members = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [one for one in itertools.chain.from_iterable(members) if isinstance(one, dict | list)]
    require(not level, too_deep)
    return value


def _csv_rows(file: File, required: Collection[str], known: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(files.MAX_ROW_BYTES)  # A cell may hold a whole book.
    lines = file.lines()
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
        first = skipped + reader.line_num + 1
        where = f"{file}, line {first}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            require("limit" not in str(error), f"{where}: a cell is over the limit of {files.MAX_ROW_BYTES >> 20} MiB.")
            raise RingError(f"{where}: broken quoting ({error}). Quote the cell and double the quotes in it.") from None
        if cells is None:
            return
        if not "".join(cells).strip() or [column(cell) for cell in cells] == header:
            continue
        require(
            len(cells) >= len(header) - header.count("") and not "".join(cells[len(header) :]).strip(),
            f"{where}: found {len(cells)} cells under a header of {len(header)}. "
            f"Give every row all its cells, and quote a cell that holds {separator!r} or a line break.",
        )
        require(
            file.suffix != ".tsv" or not _swallows_rows(cells, len(header)),
            f"{where}: a cell opens with a quote and runs on over what look like rows. Quote it and double its quotes, "
            "or save the file as CSV.",
        )
        yield Row(where, dict(zip(header, cells, strict=False)), (first, skipped + reader.line_num))


def _swallows_rows(cells: list[str], width: int) -> bool:
    """Many writers of TSV never quote, so a text that opens with a quotation mark may run on to one in a later row.

    It has, if each of its lines would be a row as it stands, and opens as the first does: with a number, or without.
    """
    rows = [line.split("\t") for line in "\t".join(cells).split("\n") if line.strip()]
    is_alike = (len(row) == width and row[0].strip() and row[0].isdigit() == rows[0][0].isdigit() for row in rows)
    return len(rows) > 1 and width > 1 and all(is_alike)


def _find_header(
    file: File, lines: list[str], required: Collection[str], known: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's index among `lines`, its separator and its columns."""
    separators = "\t,;|" if file.suffix == ".tsv" else ",\t;|"
    readings = [
        (index, separator, [column(cell) for cell in next(csv.reader([line], delimiter=separator), [])])
        for index, line in enumerate(lines)
        for separator in separators
    ]
    headers = [reading for reading in readings if any(name in required for name in reading[2])]
    if not headers:
        raise NoHeader(
            f"{file} needs a header row with a column named one of: {', '.join(required)}. Name another with --field."
        )
    index, separator, header = max(headers, key=lambda reading: len(set(reading[2]).intersection(known)))
    for name in known:
        require(header.count(name) < 2, f"{file} has two columns named {name!r}. Remove or rename one.")
    return index, separator, header


def _parquet_rows(file: File, known: Collection[str]) -> Iterator[Row]:
    # Imported here because it is slow to load and most corpora are not Parquet.
    import pyarrow
    import pyarrow.parquet

    def values(name: str, array: pyarrow.Array) -> list[Any]:
        try:
            return array.to_pylist()
        except (pyarrow.ArrowException, ValueError, OverflowError):  # Such as a date that Python cannot hold.
            if column(name) in known:
                raise
            return [None] * len(array)

    def rows(batch: pyarrow.RecordBatch) -> Iterator[dict[str, Any]]:
        columns = map(values, batch.schema.names, batch.columns)
        return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))

    try:
        with file.open() as stream:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(batch_size=1024)
            for number, fields in enumerate(itertools.chain.from_iterable(map(rows, batches)), 1):
                yield make_row(f"{file}, row {number}", fields)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise RingError(f"Cannot read {file} as Parquet: {error}") from None
