"""Users' files to documents, questions and instructions."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from etils import epath

from ring_jax.corpus import formats
from ring_jax.corpus.datasets import Dataset
from ring_jax.corpus.formats import Row
from ring_jax.corpus.records import Document, Instruction, Question
from ring_jax.corpus.units import sentence_around
from ring_jax.errors import RingError, require

__all__ = [
    "checksum",
    "documents_from_rows",
    "questions_from_rows",
    "read_documents",
    "read_instructions",
    "read_questions",
]

T = TypeVar("T")

# The names that each field goes by, the preferred one first.
_ID = ("id", "_id", "doc_id", "docid", "document_id")
_TITLE = ("title", "headline")
_TEXT = ("text", "content", "contents", "body", "article", "passage", "context", "document")
_QUESTION = ("question", "query")
_ANSWERS = ("answers", "answer")
_DOCUMENT = ("document", "document_id", "doc_id", "docid", "title")
_REFERENCE = ("reference", "evidence")
_PROMPT = ("prompt", "instruction", "question")
_INPUT = ("input", "context")
_RESPONSE = ("response", "output", "answer", "completion")

_HEADING = re.compile(r"\s*# +(.+)\n")


def checksum(path: epath.PathLike) -> str:
    return dataset.checksum() if (dataset := Dataset.parse(path)) else formats.checksum(path)


def read_documents(path: epath.PathLike) -> Iterator[Document]:
    if dataset := Dataset.parse(path):
        return documents_from_rows(dataset.rows(None, "document"), dataset.name)
    files = formats.list_files(path, formats.SUFFIXES)
    return _checked((found for name, file in files for found in _file_documents(name, file)), path)


def read_questions(path: epath.PathLike) -> Iterator[Question]:
    if dataset := Dataset.parse(path):
        return questions_from_rows(dataset.rows("query", "answer"), dataset.name)
    return _questions(_rows(path, _QUESTION, _ANSWERS + _DOCUMENT + _REFERENCE), path)


def read_instructions(path: epath.PathLike) -> Iterator[Instruction]:
    if dataset := Dataset.parse(path):
        rows = _numbered(dataset.rows("question", "completion"), dataset.name)
    else:
        rows = _rows(path, _PROMPT, _INPUT + _RESPONSE)
    return _nonempty((found for row in _filled(rows) for found in _instructions(row)), f"{path} holds no instructions.")


def documents_from_rows(rows: Iterable[Mapping[str, Any]], origin: str) -> Iterator[Document]:
    """`origin` names the rows in errors and in the ids of documents that have none. Values may be bytes or NumPy's."""
    return _checked(_documents(_numbered(rows, origin), origin), origin)


def questions_from_rows(rows: Iterable[Mapping[str, Any]], origin: str) -> Iterator[Question]:
    return _questions(_numbered(rows, origin), origin)


def _numbered(rows: Iterable[Mapping[str, Any]], origin: str) -> Iterator[Row]:
    return (formats.make_row(f"{origin}, row {number}", row) for number, row in enumerate(rows, 1))


def _rows(path: epath.PathLike, required: tuple[str, ...], optional: tuple[str, ...]) -> Iterator[Row]:
    """A text file gives a row a line. In a folder it is more likely a licence or a note, so there it is skipped."""
    for _, file in formats.list_files(path, formats.TABLE_SUFFIXES):
        if file.suffix.lower() in formats.TEXT_SUFFIXES:
            for number, line in enumerate(formats.read_lines(file), 1):
                yield Row(f"{file}, line {number}", {required[0]: line})
        else:
            yield from formats.read_rows(file, required, required + optional)


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    def blank(value: object) -> bool:
        return value is None or (isinstance(value, str) and not value.strip())

    return (row for row in rows if not all(map(blank, row.fields.values())))


def _nonempty(records: Iterator[T], message: str) -> Iterator[T]:
    first = next(records, None)
    if first is None:
        raise RingError(message)
    yield first
    yield from records


def _file_documents(name: str, file: epath.Path) -> Iterator[tuple[str, Document]]:
    if file.suffix.lower() not in formats.TEXT_SUFFIXES:
        yield from _documents(formats.read_rows(file, _TEXT, _TEXT + _ID + _TITLE), name)
        return
    title, text = file.stem, "".join(formats.read_lines(file))
    if heading := _HEADING.match(text):
        title, text = heading[1].strip(), text[heading.end() :]
    yield str(file), Document(name, title, text.strip())


def _documents(rows: Iterable[Row], name: str) -> Iterator[tuple[str, Document]]:
    for number, row in enumerate(_unwrapped(rows), 1):
        identifier, title = _field(row, _ID), _field(row, _TITLE)
        if "paragraphs" in row.fields and not any(key in row.fields for key in _TEXT):
            text = "\n\n".join(_required(paragraph, _TEXT) for paragraph in _children(row, "paragraphs"))
            identifier, title = identifier or title, title.replace("_", " ")
        else:
            text = _required(row, _TEXT, may_be_empty=True)
        yield row.where, Document(identifier or f"{name}:{number}", title, text)


def _checked(documents: Iterable[tuple[str, Document]], origin: object) -> Iterator[Document]:
    first_seen: dict[str, str] = {}
    any_text = False
    for where, document in documents:
        if document.id in first_seen:
            raise RingError(
                f"{where}: the id {document.id!r} is already used at {first_seen[document.id]}. "
                "Give each document its own."
            )
        first_seen[document.id] = where
        any_text = any_text or bool(document.text)
        yield document
    require(any_text, f"The corpus is empty: {origin} holds no document with any text.")


def _questions(rows: Iterable[Row], origin: object) -> Iterator[Question]:
    questions = (_question(flat) for row in _unwrapped(rows) for flat in _flatten_squad(row))
    return _nonempty(questions, f"{origin} holds no questions.")


def _flatten_squad(row: Row) -> Iterator[Row]:
    if "paragraphs" not in row.fields:
        yield row
        return
    document = _field(row, _ID + _TITLE)
    for paragraph in _children(row, "paragraphs"):
        for asked in _children(paragraph, "qas"):
            yield Row(asked.where, {"document": document, "context": paragraph.fields.get("context"), **asked.fields})


def _question(row: Row) -> Question:
    answers = _answers(row)
    reference = _field(row, _REFERENCE)
    if not reference and answers and (context := _string(row.fields.get("context"), row, "context")):
        answer, start = answers[0]
        if not isinstance(start, int | np.integer) or not context.startswith(answer, start):
            start = context.find(answer) if context.count(answer) == 1 else -1
        if start >= 0:
            reference = sentence_around(context, start, start + len(answer))
    texts = tuple(dict.fromkeys(text for text, _ in answers))
    return Question(_required(row, _QUESTION), texts, _field(row, _DOCUMENT) or None, reference or None)


def _answers(row: Row) -> list[tuple[str, Any]]:
    """Each answer, with its offset in the row's context if the row gives one."""
    value = next((row.fields[name] for name in _ANSWERS if row.fields.get(name) is not None), None)
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]]""", value):
        value = _list_in_cell(value)
    if isinstance(value, Mapping):  # Hugging Face and TFDS keep SQuAD's answers by column.
        require("text" in value, f"{row.where}: an answer that is an object needs a 'text' field.")
        texts, starts = _listed(value["text"]), _listed(value.get("answer_start"))
        pairs = list(zip(texts, starts + [None] * len(texts), strict=False))
    else:
        pairs = [
            (item.get("text", item), item.get("answer_start")) if isinstance(item, Mapping) else (item, None)
            for item in _listed(value)
        ]
    return [(text, start) for item, start in pairs if (text := _string(item, row, "answers").strip())]


def _list_in_cell(cell: str) -> Any:
    """A list as JSON or as pandas writes it; anything else is an answer that happens to open with a bracket."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(cell.strip())
    return cell


def _instructions(row: Row) -> Iterator[Instruction]:
    if row.fields.get("messages") is not None:
        # Later turns lean on earlier ones, so only the first exchange stands alone.
        turns = [(_field(turn, ("role",)).lower(), _field(turn, ("content",))) for turn in _children(row, "messages")]
        asked = next((index for index, (role, content) in enumerate(turns) if role == "user" and content), None)
        if asked is None:
            raise RingError(f"{row.where}: 'messages' holds no turn with the role 'user'.")
        replies = [content for role, content in turns[asked + 1 : asked + 2] if role == "assistant" and content]
        yield Instruction(turns[asked][1], replies[0] if replies else None)
        return
    prompt = _required(row, _PROMPT)
    for instance in _children(row, "instances") or [row]:
        yield Instruction(f"{prompt}\n\n{_field(instance, _INPUT)}".strip(), _field(instance, _RESPONSE) or None)


def _unwrapped(rows: Iterable[Row]) -> Iterator[Row]:
    """Opens SQuAD's wrapper, `{"data": [...]}`."""
    for row in _filled(rows):
        if isinstance(row.fields.get("data"), list) and not any(name in row.fields for name in _TEXT + _QUESTION):
            yield from _children(row, "data")
        else:
            yield row


def _children(row: Row, name: str) -> list[Row]:
    items = _listed(row.fields.get(name))
    return [formats.make_row(f"{row.where}, {name}[{index}]", item) for index, item in enumerate(items)]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _required(row: Row, names: tuple[str, ...], *, may_be_empty: bool = False) -> str:
    if not any(name in row.fields for name in names):
        raise RingError(f"{row.where}: no {names[0]!r} field. It has: {', '.join(row.fields)}. Rename or add one.")
    value = _field(row, names)
    require(value or may_be_empty, f"{row.where}: {names[0]!r} is empty. Fill it in or remove the row.")
    return value


def _field(row: Row, names: tuple[str, ...]) -> str:
    """The first of these fields that the row has; empty if it has none."""
    name = next((name for name in names if row.fields.get(name) is not None), None)
    return "" if name is None else _string(row.fields[name], row, name).strip()


def _string(value: Any, row: Row, name: str) -> str:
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
    return text
