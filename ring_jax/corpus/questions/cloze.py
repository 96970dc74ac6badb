"""Cloze questions, which teach reading: a part of a unit is taken out, and asked for in the words around it."""

import re
from collections.abc import Iterator

import numpy as np

from ring_jax.corpus.questions.probes import SENTENCE, make_probe
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text.quotes import INLINE, code_blocks
from ring_jax.corpus.text.words import STOP_WORDS, find_words, is_unspaced

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_CAPITALISED = r"(?:[A-Z]\.|[A-ZÀ-Þ][\w'’-]*\w)"
_NAME = rf"{_CAPITALISED}(?: (?:(?:of|of the|de|van|von) )?{_CAPITALISED})*"
# What is asked for, and the ways of asking. Where two overlap, the earlier one stands.
_KINDS = {
    INLINE.pattern: "what|which|what is the|how do i|how to|which option|what is the default|",
    rf"(?P<answer>(?:\d\d? )?{_MONTH}(?: \d\d?,)? \d{{4}}|{_MONTH} \d\d?\b)": "when|when did|when was|when does|date",
    r"\b(?P<answer>(?:1\d|20)\d\ds?)\b": "when|when did|when was|what year did|what year was|year",
    r"(?P<answer>[$€£]?\b\d+(?:[.,]\d+)*(?:%| million| billion)?)(?!\w)": "how many|how much|how long|what is the",
    r"\b(?P<answer>two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)\b": "how many",
    rf"\b(?:in|at|near|from) (?:the )?(?P<answer>{_NAME}(?:, {_NAME})?)": "where|where is|where did|where was|what",
    rf"\bby (?:[a-zA-Z]+ ){{0,3}}?(?P<answer>{_NAME}(?: and {_NAME})?)": "who|who|who is the|who was",
    rf"(?P<answer>{_NAME})": "who|who|who is|who was the|what|what is the|which|name the",
    r"\b(?:is|are|was|means|called) (?P<answer>(?:an?|the) [a-z][^,.;:()\n]{3,50}\w)(?=[,.;:])": "what is|meaning of",
}
_ASKING_HOW = "how do i|how to|tell me how to|show me how to|command to|example of|"
_KEPT_WORDS, _REACH = 0.65, 7


def make_cloze(unit: Unit, rng: np.random.Generator) -> tuple[str, int, int]:
    """A question, and where its answer starts and ends in the unit's content."""
    text, gaps = unit.content, [] if is_unspaced(unit.content) else [*_gaps(unit.content)]
    if not gaps:
        probe = make_probe(unit, 0, rng)
        start = text.index(probe.answer, text.index(probe.reference))
        return probe.question, start, start + len(probe.answer)
    weights = np.sqrt([end - start for start, end, _ in gaps])
    start, end, openers = gaps[rng.choice(len(gaps), p=weights / weights.sum())]
    sentences = [found.span() for found in SENTENCE.finditer(text) if found.start() <= start]
    if openers is _ASKING_HOW:  # Code is asked for in the words that introduce it.
        before, after = _words(text[: text.rfind("\n", 0, start - 1) + 1])[-2 * _REACH :], []
    else:
        before, after = _words(text[sentences[-1][0] : start])[-_REACH:], _words(text[end : sentences[-1][1]])[:_REACH]
    before, after = before[rng.integers(len(before) // 2 + 1) :], after[: rng.integers(len(after) + 1)]
    cue = [word for word in (before + after if rng.random() < 0.6 else after + before) if rng.random() < _KEPT_WORDS]
    if (rng.random() < 0.6 or not cue) and text[start:end] not in unit.title:
        at = rng.choice([0, len(cue)])
        cue[at:at] = [word for word in _words(unit.title)[:5] if word not in cue]
    question = " ".join([rng.choice(openers.split("|")), *cue]).strip() or "what"
    return question.lower() if rng.random() < 0.6 else f"{question[0].upper()}{question[1:]}?", start, end


def _gaps(text: str) -> Iterator[tuple[int, int, str]]:
    taken = np.zeros(len(text), bool)
    for block in code_blocks(text):
        taken[block.start : block.end] = True
        yield *block.code, _ASKING_HOW
    for pattern, openers in _KINDS.items():
        for found in re.finditer(pattern, text):
            start, end = found.span("answer")
            if found["answer"].strip() and not taken[start:end].any() and found["answer"].lower() not in STOP_WORDS:
                taken[start:end] = True
                yield start, end, openers


def _words(text: str) -> list[str]:
    return [found[0] for found in find_words(text)]
