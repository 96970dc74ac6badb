"""The layout of a response that searches: a lead-in, the recalled unit, and the answer.

Tags are plain text, because frozen embeddings could not learn new special tokens.
"""

import dataclasses
import json
import re

from ring_jax.corpus.records import Unit, escape_tags

LEAD_IN = "Let me recall."
RETRIEVAL_START, RETRIEVAL_END = "<retrieval>", "</retrieval>"
ANSWER_START, ANSWER_END = "<answer>", "</answer>"
CONTENT_START = '", "content": "'
TAG_TOKENS = 24
"""Enough tokens for the lead-in, the answer's tags and the end of the turn."""

_WELL_FORMED = re.compile(
    r"[^<]*<retrieval>((?!</?retrieval>).)*</retrieval>\s*<answer>((?!</?answer>).)*</answer>\s*", re.S
)
# The answer's closing tag, or as much of it as has been written.
_CLOSING = re.compile("|".join([ANSWER_END, *(rf"{ANSWER_END[:n]}\Z" for n in range(1, len(ANSWER_END)))]))
_STRING = r'"((?:[^"\\]|\\.)*)'
_FIELDS = re.compile(rf'\s*\{{"title": {_STRING}(?:", "content": {_STRING})?', re.S)


def retrieval_block(unit: Unit) -> str:
    return f" {RETRIEVAL_START} {unit.text} {RETRIEVAL_END}"


def answer_block(answer: str) -> str:
    return f" {ANSWER_START} {escape_tags(answer)} {ANSWER_END}"


@dataclasses.dataclass(frozen=True)
class Response:
    searched: bool
    evidence: Unit | None
    answer: str
    well_formed: bool
    """A retrieval block that holds a unit is followed by an answer block, and by nothing else."""


def parse(text: str) -> Response:
    """Reads a response, or as much of one as has been written."""
    before, searched, rest = text.partition(RETRIEVAL_START)
    if not searched or before.strip() not in ("", LEAD_IN):  # Elsewhere the tag is text, perhaps echoed from a user.
        return Response(False, None, text.strip(), False)
    block, _, rest = rest.partition(RETRIEVAL_END)
    fields = _FIELDS.match(block)
    evidence = Unit(unescape(fields[1]), unescape(fields[2] or "")) if fields else None
    answer = _CLOSING.split(rest.partition(ANSWER_START)[2])[0].replace("\\u003c", "<").strip()
    complete = evidence is not None and block.strip() == evidence.text
    return Response(True, evidence, answer, complete and _WELL_FORMED.fullmatch(text) is not None)


def unescape(text: str) -> str:
    try:
        # A model can write half of a surrogate pair, which no stream could print.
        return json.loads(f'"{text}"', strict=False).encode(errors="replace").decode()
    except ValueError:
        return text
