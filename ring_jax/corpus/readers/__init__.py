"""Users' files to documents, questions and instructions."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from etils import epath

from ring_jax.console import counted, warn
from ring_jax.corpus.readers import fields, files, folders, formats
from ring_jax.corpus.readers.datasets import Dataset
from ring_jax.corpus.readers.fields import Mapped, Names
from ring_jax.corpus.readers.files import File, MissingExtra, NoDocument, NotText
from ring_jax.corpus.readers.folders import Skipped
from ring_jax.corpus.readers.formats import Row
from ring_jax.corpus.readers.instructions import CHATS, instructions_of
from ring_jax.corpus.readers.pages import read_page
from ring_jax.corpus.readers.questions import questions_of
from ring_jax.corpus.records import Document, Instruction, Location, Question
from ring_jax.errors import RingError, require

T = TypeVar("T")

_LONGEST_TITLE_LINE = 300


def checksum(path: epath.PathLike) -> str:
    """Of what `read_documents` would read."""
    if dataset := Dataset.parse(path):
        return dataset.checksum()
    if (found := files.visible(path)) is None:
        return files.checksum(files.alone(path))
    return files.checksum([file for file in found if not folders.why_skipped(file)])


def read_documents(
    path: epath.PathLike, mapped: Mapped = None, *, skipped: Skipped | None = None
) -> Iterator[Document]:
    """`skipped` is told of a folder's other files."""
    if dataset := Dataset.parse(path):
        return documents_from_rows(dataset.rows(None, "document"), dataset.name, mapped)
    if (found := files.visible(path)) is None:
        return _checked(_file_documents(files.alone(path), mapped), path)
    return _checked(_folder_documents(path, found, mapped, skipped), path)


def read_questions(path: epath.PathLike, mapped: Mapped = None, *, keep_empty: bool = False) -> Iterator[Question]:
    """An empty question is left out with a warning, unless the caller is to count it."""
    if dataset := Dataset.parse(path):
        return questions_from_rows(dataset.rows("query", "answer"), dataset.name, mapped)
    return _questions(_rows(path, fields.OF_QUESTIONS, mapped), path, keep_empty)


def read_gold(path: epath.PathLike, mapped: Mapped = None, *, unanswerable: bool = False) -> list[Question]:
    """With `unanswerable`, some may have no answer, which means that the documents have none."""
    questions = list(read_questions(path, mapped))
    require(any(one.answers for one in questions), f"{path}: no question has an answer to score against. Add them.")
    for one in questions:
        require(one.answers or unanswerable, f"{path}: the question {one.question!r} has no answer to score against.")
    return questions


def read_instructions(path: epath.PathLike, mapped: Mapped = None) -> Iterator[Instruction]:
    if dataset := Dataset.parse(path):
        rows = _numbered(dataset.rows("question", "completion"), dataset.name, fields.OF_INSTRUCTIONS, mapped)
    else:
        rows = _rows(path, fields.OF_INSTRUCTIONS, mapped)
    return _filled(
        (found for row in rows for found in instructions_of(row)), lambda one: one.prompt, path, "instructions"
    )


def documents_from_rows(rows: Iterable[Mapping[str, Any]], origin: str, mapped: Mapped = None) -> Iterator[Document]:
    """`origin` names the rows in errors and in the ids of documents that have none. Values may be bytes or NumPy's."""
    return _checked(_documents(_numbered(rows, origin, fields.OF_DOCUMENTS, mapped), origin), origin)


def questions_from_rows(rows: Iterable[Mapping[str, Any]], origin: str, mapped: Mapped = None) -> Iterator[Question]:
    return _questions(_numbered(rows, origin, fields.OF_QUESTIONS, mapped), origin)


def _numbered(
    rows: Iterable[Mapping[str, Any]], origin: str, record: tuple[Names, ...], mapped: Mapped
) -> Iterator[Row]:
    numbered = (formats.make_row(f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))
    return _understood(numbered, record, mapped)


def _table(file: File, record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    accepted = _accepted(record, mapped)
    rows = formats.read_rows(file, accepted[0], [name for names in accepted for name in names])
    return _understood(rows, record, mapped)


def _accepted(record: tuple[Names, ...], mapped: Mapped) -> list[Names]:
    """The URL is not among them, since it must have no say in how a row is read."""
    own = fields.columns(record, mapped)
    return [(own[names[0]],) if names[0] in own else names for names in record if names != fields.URL]


def _understood(rows: Iterable[Row], record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    needed = _accepted(record, mapped)[0] + (CHATS if record == fields.OF_INSTRUCTIONS else ())
    return fields.renamed(fields.unwrapped(rows, needed), record, mapped)


def _rows(path: epath.PathLike, record: tuple[Names, ...], mapped: Mapped) -> Iterator[Row]:
    """A text file gives a row a line. In a folder it is more likely a licence or a note, so there it is skipped."""
    for file in files.list_files(path, (*files.TABLE_SUFFIXES, ".xlsx")):
        if file.suffix in files.TEXT_SUFFIXES:
            lines = enumerate(file.lines(), 1)
            yield from (Row(f"{file}, line {number}", {record[0][0]: line}) for number, line in lines if line.strip())
        else:
            yield from _table(file, record, mapped)


def _filled(
    records: Iterable[T], text_of: Callable[[T], str], origin: object, kind: str, keep_empty: bool = False
) -> Iterator[T]:
    filled = empty = 0
    for record in records:
        filled, empty = filled + bool(text_of(record)), empty + (not text_of(record))
        if keep_empty or text_of(record):
            yield record
    require(filled, f"{origin} holds no {kind}.")
    if empty and not keep_empty:
        warn(f"Empty {kind} left out of {origin}: {empty:,}.")


def _questions(rows: Iterable[Row], origin: object, keep_empty: bool = False) -> Iterator[Question]:
    asked = (found for row in rows for found in questions_of(row))
    return _filled(asked, lambda one: one.question, origin, "questions", keep_empty)


def _folder_documents(
    folder: object, found: list[File], mapped: Mapped, skipped: Skipped | None
) -> Iterator[tuple[str, Document]]:
    refusal, any_read = None, False
    for file in counted(found, "reading the corpus", "files"):
        if reason := folders.why_skipped(file):
            if skipped:
                skipped.add(file, reason)
            continue
        documents = _file_documents(file, mapped)
        try:
            if file.suffix in files.TABLE_SUFFIXES and file.suffix != ".parquet":
                folders.require_text(file)
            first = next(documents, None)
        except MissingExtra:
            raise
        except RingError as error:
            if isinstance(error, NoDocument):
                reason = error.reason
            elif isinstance(error, NotText) or file.suffix not in files.TABLE_SUFFIXES:
                reason = f"as unreadable ({str(error).replace(str(file), 'the file').rstrip('.')})"
            elif folders.has_no_text(file, mapped):
                reason = "with no field of text. If there is one, name the field with --field text=NAME"
            else:
                raise
            refusal = refusal or error
            if skipped:
                skipped.add_unreadable(file, reason)
            continue
        if skipped and not (first and (first[1].text or file.suffix in files.TABLE_SUFFIXES)):
            skipped.add(file, folders.EMPTY)
        any_read = True
        yield from itertools.chain([first] if first else [], documents)
    if not any_read:
        raise refusal or RingError(f"{folder} holds no document that ends in {', '.join(files.SUFFIXES)}.")
    if skipped:
        skipped.warn_if_most(len(found), folder)


def _file_documents(file: File, mapped: Mapped) -> Iterator[tuple[str, Document]]:
    require(file.suffix in files.SUFFIXES, f"{file} is not in a known format. Use one of {', '.join(files.SUFFIXES)}.")
    if file.suffix in files.TABLE_SUFFIXES or (file.suffix == ".xlsx" and _lists_documents(file, mapped)):
        yield from _documents(_table(file, fields.OF_DOCUMENTS, mapped), str(file.unpacked), file.name)
    else:
        yield str(file), read_page(file)


def _lists_documents(workbook: File, mapped: Mapped) -> bool:
    """A row for each, as in a CSV file. If it has any other column, it is a page of tables, so that none is lost."""
    accepted = [*_accepted(fields.OF_DOCUMENTS, mapped), fields.URL]
    try:
        first = [*formats.read_rows(workbook, accepted[0], ()), None][0]
    except formats.NoHeader:
        return False
    if first is None:
        return False
    return "text" in (mapped or ()) or first.fields.keys() <= {*itertools.chain(*accepted), ""}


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
