"""A row as questions, in each of the field's layouts."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ring_jax.corpus.readers import fields
from ring_jax.corpus.readers.formats import Row
from ring_jax.corpus.records import Question
from ring_jax.corpus.text.units import sentence_around
from ring_jax.errors import RingError, require

_STRUCTURE = re.compile(r"""\s*(?:\[\s*(?:["'\]{]|[\d.]+,\s)|\{["'](?:text|answer_start)["'])""")
_NUMPY = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=["']))?|\barray(?=\()|,\s*dtype=\w+""")


def questions_of(row: Row) -> Iterator[Question]:
    return map(_question, _flatten_squad(row))


def _flatten_squad(row: Row) -> Iterator[Row]:
    if "paragraphs" not in row.fields or any(name in row.fields for name in fields.QUESTION):
        yield row
        return
    document = fields.first(row, fields.ID + fields.TITLE)
    for paragraph in fields.children(row, "paragraphs"):
        for asked in fields.children(paragraph, "qas"):
            yield Row(asked.where, {"document": document, "context": paragraph.fields.get("context"), **asked.fields})


def _question(row: Row) -> Question:
    answers, question = _answers(row), fields.prompt(row, fields.required(row, fields.QUESTION, may_be_empty=True))
    document, reference = fields.first(row, fields.DOCUMENT), fields.first(row, fields.REFERENCE)
    texts, context = tuple(dict.fromkeys(text for text, _ in answers)), row.fields.get("context")
    if _is_hotpot(row.fields.get("supporting_facts")) and not reference:
        document, reference = _supporting_fact(row, texts)
    elif answers and not reference and not isinstance(context, list | Mapping):
        reference = _sentence_of(*answers[0], fields.as_text(context, row, "context"))
    listed = row.fields.get("documents")
    documents = (
        tuple(one for one in fields.listed(listed) if isinstance(one, str)) if not isinstance(listed, str) else ()
    )
    return Question(
        question,
        texts,
        document or None,
        reference or None,
        documents,
        _history(row),
        fields.first(row, ("standalone",)) or None,
    )


def _history(row: Row) -> tuple[str, ...]:
    """From texts, from turns with a `question`, or from messages, of which the user's count."""
    turns = fields.listed(row.fields.get("history"))
    asked = (
        (turn.get("question") or (turn.get("role") == "user" and turn.get("content")))
        if isinstance(turn, Mapping)
        else turn
        for turn in turns
    )
    return tuple(fields.prompt(row, text) for text in asked if isinstance(text, str) and text.strip())


def _sentence_of(answer: str, offset: Any, context: str) -> str:
    """Offsets are often a little out, so one only chooses among the places where the answer really is."""
    starts = [match.start() for match in re.finditer(f"(?={re.escape(answer)})", context)]
    if isinstance(offset, int | np.integer):
        starts = sorted(starts, key=lambda start: abs(start - offset))[:1]
    return sentence_around(context, starts[0], starts[0] + len(answer)) if len(starts) == 1 else ""


def _is_hotpot(facts: Any) -> bool:
    if isinstance(facts, Mapping):
        return "sent_id" in facts
    return isinstance(facts, list) and bool(facts) and all(isinstance(fact, list | tuple) for fact in facts)


def _supporting_fact(row: Row, answers: tuple[str, ...]) -> tuple[str, str]:
    """HotpotQA's title and sentence that hold the answer. A unit holds one hop, so for yes or no it is the first."""

    def pairs(name: str, second: str) -> Any:
        value = row.fields.get(name) or []
        return zip(value["title"], value[second], strict=True) if isinstance(value, Mapping) else value

    try:
        paragraphs = dict(pairs("context", "sentences"))
        facts = [
            (str(title), "".join(paragraphs.get(title, [])[index : index + 1]).strip())
            for title, index in pairs("supporting_facts", "sent_id")
        ]
    except (KeyError, TypeError, ValueError):
        raise RingError(f"{row.where}: 'supporting_facts' and 'context' are not in HotpotQA's layout.") from None
    spans = [answer for answer in answers if answer.lower() not in ("yes", "no")]
    return max(facts, key=lambda fact: any(span in fact[1] for span in spans), default=("", ""))


def _answers(row: Row) -> list[tuple[str, Any]]:
    """Each answer, with its offset in the row's context if the row gives one."""
    value = next((row.fields[name] for name in fields.ANSWERS if row.fields.get(name) is not None), None)
    if isinstance(value, str) and _STRUCTURE.match(value):
        value = _structure_in_cell(value.strip())
    if isinstance(value, Mapping):  # Hugging Face and TFDS keep SQuAD's answers by column.
        require("text" in value, f"{row.where}: an answer that is an object needs a 'text' field.")
        texts, starts = fields.listed(value["text"]), fields.listed(value.get("answer_start"))
        pairs = list(zip(texts, starts + [None] * len(texts), strict=False))
    else:
        pairs = [
            (item.get("text", item), item.get("answer_start")) if isinstance(item, Mapping) else (item, None)
            for item in fields.listed(value)
        ]
    return [(text, start) for item, start in pairs if (text := fields.as_text(item, row, "answers").strip())]


def _structure_in_cell(cell: str) -> Any:
    """As JSON or pandas writes it; anything else is an answer that happens to open with a bracket."""
    # pandas prints a NumPy array with no commas, or inside `array(..., dtype=...)`.
    python = _NUMPY.sub(lambda match: f"{match[1]}{',' if match[2] else ''}" if match[1] else "", cell)
    for parse, text in ((json.loads, cell), (ast.literal_eval, python)):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return cell
