"""Probes: rule-made questions, which teach the model to find a unit from a few of its words.

A real question keeps two to five words of a sentence, reorders them, and surrounds them with words of its own. Probes
imitate that, so that the search gate learns to key on the former and to ignore the latter.
"""

import bisect
import itertools
import math
import re
import zlib
from typing import Literal

import numpy as np

from ring_jax.corpus.records import Triple, Unit
from ring_jax.corpus.text.words import STOP_WORDS, find_words, is_unspaced

SENTENCE = re.compile(r"\S.*?(?:(?<=\w\w\w|..[)\"”\d])[.!?](?=\s)|[。！？]|$)", re.M)

_OPENERS = {
    "number": "How many|How much|When did|When was|In what year did|What year was|In which year was|How long did",
    "name": "Who|Who was|Who is|Who did|Where is|Where did|Where was|Which|What is the name of the|What",
    "thing": "What|What is|What is the|What was the|What are|What did|What does|What do|What type of|What kind of|"
    "Which|Why did|Why is|How did|How is|What were the|What can|What has|Name the",
}
_UNSPACED_OPENERS = {"number": "是多少|在什么时候|有多少|在哪一年", "thing": "是什么|是谁|在哪里|是哪个|有什么|为什么"}
_LINKS = "the|the|the|of|of the|in|in the|to|for|a|and|that|with|by|on|from|is|was|have|be"
_FILLERS = (
    "called|used|known|named|made|happen|first|main|other|people|group|place|part|term|cause|result|use|get|do|"
    "located|considered|example|reason|way|kind|found|take|include|become|say|some|often|another|usually|need"
)

Use = Literal["training", "validation", "test"]
_USES: tuple[Use, ...] = ("validation", "test", *("training",) * 14)


def make_probe(unit: Unit, index: int, rng: np.random.Generator, use: Use = "training") -> Triple:
    """A random probe for the unit with this index.

    A hash of the question decides its use, so no text can be both trained on and held out.
    """
    attempt = 0
    while True:
        question, answer, sentence = _draft(unit, rng)
        question += "?" * (attempt // 200)  # A unit of one character has very few probes.
        if _USES[zlib.crc32(question.encode()) % len(_USES)] == use:
            return Triple(question, answer, sentence, index, "probe")
        attempt += 1


def _draft(unit: Unit, rng: np.random.Generator) -> tuple[str, str, str]:
    sentences = SENTENCE.findall(unit.content) or [unit.content]
    sentence = sentences[_weighted([math.sqrt(len(sentence)) for sentence in sentences], rng)]
    matches = find_words(sentence) or list(re.finditer(r".+", sentence, re.S))
    words = [match[0] for match in matches]
    unspaced = is_unspaced(sentence)

    start, stop = _answer_span(words, unspaced, rng)
    answer = sentence[matches[start].start() : matches[stop - 1].end()]
    reach = int(rng.integers(4, 12)) * (2 if unspaced else 1)
    cue = words[max(0, start - reach) : start] + words[stop : stop + reach] or words
    write = _unspaced_question if unspaced else _spaced_question
    return write(cue, answer, unit.title, rng), answer, sentence


def _answer_span(words: list[str], unspaced: bool, rng: np.random.Generator) -> tuple[int, int]:
    """A short run of content words. Names and numbers are what people ask for most."""
    weights = [0.01 if word.lower() in STOP_WORDS else 1 if _kind(word) == "thing" else 2 for word in words]
    start = _weighted(weights, rng)
    stop, kind = start + 1, _kind(words[start])

    def continues(index: int) -> bool:
        return 0 <= index < len(words) and _kind(words[index]) == kind and words[index].lower() not in STOP_WORDS

    longest = 4 if unspaced or kind == "name" else 2
    while stop - start < longest and continues(stop):
        stop += 1
    while stop - start < longest and continues(start - 1):
        start -= 1
    return start, stop


def _spaced_question(cue: list[str], answer: str, title: str, rng: np.random.Generator) -> str:
    content = [word for word in cue if word.lower() not in STOP_WORDS] or cue
    if rng.random() < 0.3:
        words = _run(cue, int(rng.integers(4, 9)), rng)
    else:
        order = [*range(len(content))]
        rng.shuffle(order)
        words = [content[i] for i in sorted(order[: rng.integers(2, 6)])]
        if rng.random() < 0.5:
            rng.shuffle(words)
        if rng.random() < 0.5:
            words.insert(rng.integers(len(words) + 1), _choose(_FILLERS, rng))
        words = [f"{_choose(_LINKS, rng)} {word}" if rng.random() < 0.35 else word for word in words]
    if title and rng.random() < 0.2:
        words.insert(rng.integers(len(words) + 1), " ".join(_run(title.split() or [title], 3, rng)))
    body = " ".join(words)
    body = body.lower() if rng.random() < 0.1 else body
    if rng.random() < 0.12:
        return f"{body[0].upper()}{body[1:]} {_choose('what|is what|by whom|where|for what reason', rng)}?"
    return f"{_choose(_OPENERS[_kind(answer)], rng)} {body}{'?' if rng.random() < 0.95 else ''}"


def _unspaced_question(cue: list[str], answer: str, title: str, rng: np.random.Generator) -> str:
    pieces = ["".join(_run(cue, int(rng.integers(2, 7)), rng)) for _ in range(rng.integers(1, 4))]
    if title and rng.random() < 0.2:
        pieces.insert(0, title[:12])
    asking = _choose(_UNSPACED_OPENERS.get(_kind(answer), _UNSPACED_OPENERS["thing"]), rng)
    pieces.insert(len(pieces) if rng.random() < 0.6 else rng.integers(len(pieces) + 1), asking)
    return "".join(pieces) + "？"


def _kind(word: str) -> str:
    return "number" if word[0].isdigit() else "name" if word[0].isupper() else "thing"


def _run(words: list[str], length: int, rng: np.random.Generator) -> list[str]:
    start = rng.integers(max(1, len(words) - length + 1))
    return words[start : start + length]


def _weighted(weights: list[float], rng: np.random.Generator) -> int:
    """What `rng.choice` draws with these weights, in a tenth of its time."""
    totals = [*itertools.accumulate(weights)]
    return bisect.bisect(totals, rng.random() * totals[-1], hi=len(totals) - 1)


def _choose(options: str, rng: np.random.Generator) -> str:
    choices = options.split("|")
    return choices[rng.integers(len(choices))]
