"""Joins a unit that cannot stand alone, such as "Sending a request...", to one beside it."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from ring_jax.corpus.text.cutting import Cut
from ring_jax.corpus.text.units import Measure
from ring_jax.corpus.text.words import find_words

_MOST_WORDS = 6
_A_SENTENCE = re.compile(r"""(?<!\.\.)[.!?。！？]["'”’)\]]*$""")
_A_VALUE = re.compile(r"[\d`@/|]")


def _is_scrap(text: str) -> bool:
    return len(text) < 80 and "\n" not in text and len(find_words(text)) <= _MOST_WORDS and not _A_SENTENCE.search(text)


def without_scraps(cuts: Sequence[Cut], max_length: int, measure: Measure) -> list[Cut]:
    """Of one document. A value under a heading of its own, such as a price, is no scrap: its title says what it is."""
    kept, at = [*cuts], 0
    while at < len(kept):
        scrap, options = kept[at], []
        if _is_scrap(text := scrap.unit.content):
            near = [other for other in (at + 1, at - 1) if 0 <= other < len(kept)]
            options = [x for x in near if kept[x].unit.title == scrap.unit.title or not _A_VALUE.search(text)]
            options.sort(key=lambda other: -_shared_headings(scrap, kept[other]))
        for other in options:
            unit = _joined(scrap, kept[other], leads=at < other)
            if (length := measure([unit.unit.text])[0]) <= max_length:
                kept[other] = unit._replace(length=length)
                del kept[at]
                break
        else:
            at += 1
    return kept


def _shared_headings(one: Cut, other: Cut) -> int:
    pairs = zip(*([*cut.unit.title.split(" > "), ""] for cut in (one, other)), strict=False)
    return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])


def _joined(scrap: Cut, other: Cut, *, leads: bool) -> Cut:
    """Under another title, the scrap brings its own heading."""
    heading, text = scrap.unit.title.rpartition(" > ")[2], scrap.unit.content
    if heading != text and not f"{other.unit.title} > ".startswith(f"{scrap.unit.title} > "):
        text = f"{heading}: {text}"
    first, last = (scrap, other) if leads else (other, scrap)
    content = f"{text}\n\n{other.unit.content}" if leads else f"{other.unit.content}\n\n{text}"
    lines = first.location.lines and last.location.lines and (first.location.lines[0], last.location.lines[1])
    location = dataclasses.replace(
        other.location, lines=lines if lines and lines[0] <= lines[1] else other.location.lines
    )
    return Cut(dataclasses.replace(other.unit, content=content), 0, location)
