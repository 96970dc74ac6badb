"""Users' files to documents, questions and instructions."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from etils import epath

from ring_jax.corpus.readers import fields, files, formats, markdown
from ring_jax.corpus.readers.datasets import Dataset
from ring_jax.corpus.readers.fields import Mapped, Names
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.formats import Row
from ring_jax.corpus.readers.instructions import instructions_of
from ring_jax.corpus.readers.questions import questions_of
from ring_jax.corpus.records import Document, Instruction, Location, Question
from ring_jax.errors import RingError, require

T = TypeVar("T")

_LONGEST_TITLE_LINE = 300


def checksum(path: epath.PathLike) -> str:
    return dataset.checksum() if (dataset := Dataset.parse(path)) else files.checksum(path)


def read_documents(path: epath.PathLike, mapped: Mapped = None) -> Iterator[Document]:
    if dataset := Dataset.parse(path):
        return documents_from_rows(dataset.rows(None, "document"), dataset.name, mapped)
    listed = files.list_files(path, files.SUFFIXES)
    return _checked((found for file in listed for found in _file_documents(file, mapped)), path)


def read_questions(path: epath.PathLike, mapped: Mapped = None) -> Iterator[Question]:
    if dataset := Dataset.parse(path):
        return questions_from_rows(dataset.rows("query", "answer"), dataset.name, mapped)
    return _questions(_rows(path, fields.OF_QUESTIONS, mapped), path)


def read_instructions(path: epath.PathLike, mapped: Mapped = None) -> Iterator[Instruction]:
    if dataset := Dataset.parse(path):
        rows = _numbered(dataset.rows("question", "completion"), dataset.name, fields.OF_INSTRUCTIONS, mapped)
    else:
        rows = _rows(path, fields.OF_INSTRUCTIONS, mapped)
    return _nonempty((found for row in rows for found in instructions_of(row)), f"{path} holds no instructions.")


def documents_from_rows(rows: Iterable[Mapping[str, Any]], origin: str, mapped: Mapped = None) -> Iterator[Document]:
    """`origin` names the rows in errors and in the ids of documents that have none. Values may be bytes or NumPy's."""
    return _checked(_documents(_numbered(rows, origin, fields.OF_DOCUMENTS, mapped), origin), origin)


def questions_from_rows(rows: Iterable[Mapping[str, Any]], origin: str, mapped: Mapped = None) -> Iterator[Question]:
    return _questions(_numbered(rows, origin, fields.OF_QUESTIONS, mapped), origin)


def _numbered(
    rows: Iterable[Mapping[str, Any]], origin: str, record: tuple[Names, ...], mapped: Mapped
) -> Iterator[Row]:
    numbered = (formats.make_row(f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))
    return fields.renamed(fields.unwrapped(numbered), record, mapped)


def _table(file: File, record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    own = fields.columns(record, mapped)
    accepted = [(own[names[0]],) if names[0] in own else names for names in record if names != fields.URL]
    rows = formats.read_rows(file, accepted[0], [name for names in accepted for name in names])
    return fields.renamed(fields.unwrapped(rows), record, mapped)


def _rows(path: epath.PathLike, record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    """A text file gives a row a line. In a folder it is more likely a licence or a note, so there it is skipped."""
    for file in files.list_files(path, files.TABLE_SUFFIXES):
        if file.suffix in files.TEXT_SUFFIXES:
            lines = enumerate(file.lines(), 1)
            yield from (Row(f"{file}, line {number}", {record[0][0]: line}) for number, line in lines if line.strip())
        else:
            yield from _table(file, record, mapped)


def _nonempty(records: Iterator[T], message: str) -> Iterator[T]:
    first = next(records, None)
    if first is None:
        raise RingError(message)
    yield first
    yield from records


def _questions(rows: Iterable[Row], origin: object) -> Iterator[Question]:
    return _nonempty((found for row in rows for found in questions_of(row)), f"{origin} holds no questions.")


def _file_documents(file: File, mapped: Mapped) -> Iterator[tuple[str, Document]]:
    if file.suffix in files.TEXT_SUFFIXES:
        text, is_markdown = file.text(files.MAX_ROW_BYTES, "Split it up."), file.suffix in files.MARKDOWN_SUFFIXES
        document = markdown.text_document(str(file.unpacked), file.unpacked.stem, text, markdown=is_markdown)
        yield str(file), dataclasses.replace(document, location=Location(file.name))
    else:
        yield from _documents(_table(file, fields.OF_DOCUMENTS, mapped), str(file.unpacked), file.name)


def _documents(rows: Iterable[Row], name: str, file: str | None = None) -> Iterator[tuple[str, Document]]:
    for number, row in enumerate(rows, 1):
        identifier, title = fields.first(row, fields.ID), fields.first(row, fields.TITLE)
        text_field = next((name for name in fields.TEXT if name in row.fields), None)
        if "paragraphs" in row.fields and not text_field:
            text = "\n\n".join(fields.required(part, fields.TEXT) for part in fields.children(row, "paragraphs"))
            identifier, title = identifier or title, title.replace("_", " ")
        else:
            text = fields.required(row, fields.TEXT, may_be_empty=True)
        if text_field == "contents":
            title, text = _with_title_line(title, text)
        location = Location(file, row.lines, url=fields.url(row.fields.get("url")))
        yield row.where, Document(identifier or f"{name}:{number}", title, text, location)


def _with_title_line(title: str, contents: str) -> tuple[str, str]:
    """FlashRAG puts the title on the first line, often in quotes."""
    line, _, rest = contents.partition("\n")
    line = line.strip()
    line = line[1:-1].replace('""', '"') if len(line) > 1 and line[0] == line[-1] == '"' else line
    is_title = rest.strip() and len(line) <= _LONGEST_TITLE_LINE and title in ("", line)
    return (line, rest.strip()) if is_title else (title, contents)


def _checked(documents: Iterable[tuple[str, Document]], origin: object) -> Iterator[Document]:
    """A row that is repeated whole passes, and is counted later."""
    first_seen: dict[str, tuple[str, int]] = {}
    any_text = False
    for where, document in documents:
        first, content = first_seen.setdefault(document.id, (where, hash(document)))
        require(
            content == hash(document),
            f"{where}: the id {document.id!r} is already used at {first}. Give each document its own.",
        )
        any_text = any_text or bool(document.text)
        yield document
    require(any_text, f"The corpus is empty: {origin} holds no document with any text.")
