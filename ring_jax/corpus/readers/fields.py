"""The names that a row's fields go by, and their values as text."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ring_jax.corpus.readers import files, formats
from ring_jax.corpus.readers.formats import Row
from ring_jax.errors import RingError, require

# The preferred name comes first.
ID = ("id", "_id", "doc_id", "docid", "document_id")
TITLE = ("title", "headline")
TEXT = ("text", "content", "contents", "body", "article", "passage", "context", "document")
URL = ("url",)
QUESTION = ("question", "query")
ANSWERS = ("answers", "answer", "golden_answers")
DOCUMENT = ("document", "document_id", "doc_id", "docid", "title")
REFERENCE = ("reference", "evidence")
PROMPT = ("prompt", "instruction", "question")
INPUT = ("input", "context")
RESPONSE = ("response", "output", "answer", "completion")

Names = tuple[str, ...]
OF_DOCUMENTS, OF_QUESTIONS, OF_INSTRUCTIONS = (
    (TEXT, ID, TITLE, URL),
    (QUESTION, ANSWERS, DOCUMENT, REFERENCE),
    (PROMPT, INPUT, RESPONSE),
)
"""The required field comes first."""
Mapped = Mapping[str, str] | None
"""From some of `MAPPABLE` to the user's own names for them."""

MAX_PROMPT_CHARACTERS = 2**18
_WEB_ADDRESS = re.compile(r"https?://\S{1,2048}", re.I)


def columns(record: tuple[Names, ...], mapped: Mapped) -> dict[str, str]:
    """The part of a mapping that concerns this kind of record."""
    return {names[0]: formats.column(mapped[names[0]]) for names in record if mapped and names[0] in mapped}


def renamed(rows: Iterable[Row], record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    """A mapped column takes the place of every usual name. A file in which no row has it is refused."""
    sources = columns(record, mapped)
    displaced = {sources.get(record[0][0]), *(name for names in record if names[0] in sources for name in names)}
    missing, row = set(sources.values()), None
    for row in rows:
        missing -= row.fields.keys()
        if sources.get(record[0][0]) in missing:
            break
        kept = {name: value for name, value in row.fields.items() if name not in displaced}
        taken = {name: row.fields[own] for name, own in sources.items() if own in row.fields}
        yield Row(row.where, kept | taken, row.lines)
    if row and missing:
        raise RingError(f"{row.where}: --field names {min(missing)!r}, but the fields are: {', '.join(row.fields)}.")


def prompt(row: Row, text: str) -> str:
    require(
        len(text) <= MAX_PROMPT_CHARACTERS,
        f"{row.where}: this prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.",
    )
    return text


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    def blank(value: object) -> bool:
        return value is None or (isinstance(value, str) and not value.strip())

    return (row for row in rows if not all(map(blank, row.fields.values())))


def unwrapped(rows: Iterable[Row], needed: Collection[str]) -> Iterator[Row]:
    """Opens SQuAD's wrapper, `{"data": [...]}`. A row that has one of the `needed` fields itself is no wrapper."""
    for row in _filled(rows):
        if holds_rows(row, "data") and not any(name in row.fields for name in needed):
            yield from children(row, "data")
        else:
            yield row


def holds_rows(row: Row, name: str) -> bool:
    """A field with a name that some layout uses is taken to mean that only if it is a list of objects, as there."""
    value = row.fields.get(name)
    return isinstance(value, list | tuple | np.ndarray) and all(isinstance(item, Mapping) for item in listed(value))


def children(row: Row, name: str) -> list[Row]:
    items = listed(row.fields.get(name))
    return [formats.make_row(f"{row.where}, {name}[{index}]", item, row.lines) for index, item in enumerate(items)]


def listed(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def required(row: Row, names: tuple[str, ...], *, may_be_empty: bool = False) -> str:
    if not any(name in row.fields for name in names):
        raise RingError(
            f"{row.where}: no {names[0]!r} field. It has: {', '.join(row.fields)}. Give --field {names[0]}=NAME."
        )
    value = first(row, names)
    require(value or may_be_empty, f"{row.where}: {names[0]!r} is empty. Fill it in or remove the row.")
    return value


def first(row: Row, names: tuple[str, ...]) -> str:
    """The first of these fields that the row has; empty if it has none."""
    name = next((name for name in names if row.fields.get(name) is not None), None)
    return "" if name is None else as_text(row.fields[name], row, name).strip()


def url(value: object) -> str | None:
    """A source may be shown as a link, so anything but a web address is passed over."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    text = text.strip().replace(" ", "%20")
    return text if _WEB_ADDRESS.fullmatch(text) and text.isprintable() else None


def as_text(value: Any, row: Row, name: str) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):  # Data frames turn a column of integers with a gap into floats and NaN.
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    if isinstance(value, Mapping | list | tuple):
        raise RingError(f"{row.where}: {name!r} should be text, but is {value!r:.40}.")
    try:
        text = "" if value is None else value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
        text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    except UnicodeError:
        raise RingError(f"{row.where}: {name!r} is not valid UTF-8 text. Repair or remove the row.") from None
    require(
        len(text) <= files.MAX_ROW_BYTES, f"{row.where}: {name!r} is over the limit of {files.MAX_ROW_BYTES >> 20} MiB."
    )
    return text
