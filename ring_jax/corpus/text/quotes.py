"""Where a quotation may start and end: never inside a word, a bracket, an item of a list or a block of code."""

import dataclasses
import itertools
import re

from ring_jax.corpus.text.units import sentence_spans
from ring_jax.corpus.text.words import find_words, is_unspaced

Span = tuple[int, int]

INLINE = re.compile(r"(?<!`)`(?P<answer>[^`\n]+)`")
_ITEM = re.compile(r"^(?P<indent>[ \t]*)(?:[-*+•]|(?P<number>\d{1,3})[.)]) +\S", re.M)
_NAME = re.compile(r"(?:[^\W\u3040-\u30ff\u3400-\u9fff]|(?<=\d)[.,](?=\d))+")
_TABLE_ROW = re.compile(r"^ *\|.*\| *$", re.M)
_ELLIPSIS, _OPENING_WORDS, _CLOSING_WORDS = " ... ", 6, 3
_LONGEST_FACT, _SHORTEST_SENTENCE = 10, 4
# A longer run of tildes underlines a heading in reStructuredText. A unit may be a part of a file, which a Markdown
# parser would misread.
_FENCE = re.compile(r"^[ \t>]*+(?:(?:[-*+]|\d+[.)]) ++)?(?P<marks>`{3,}+|~~~(?!~))(?P<language>[^`\n]*+)$", re.M)
_PAIRS = ("()", "[]", "{}", "“”", "（）", "《》")


@dataclasses.dataclass(frozen=True)
class Block:
    start: int
    end: int
    code: tuple[int, int]
    """What lies between its fences."""


def code_blocks(text: str) -> list[Block]:
    """A block that is too long for one unit is cut, so a text may start or end inside one."""
    blocks, fences = [], [*_FENCE.finditer(text)]

    def add(start: int, first: int, last: int, end: int) -> None:
        if (code := text[first:last]).strip():
            blocks.append(Block(start, end, (last - len(code.lstrip("\r\n")), first + len(code.rstrip()))))

    bare = len(fences) % 2 and not fences[0]["language"].strip()
    if bare and (before := text[: fences[0].start()]).strip() and not re.search(r"(?:[:：]|\n)\s*\n\Z", before[-99:]):
        add(0, 0, *fences.pop(0).span())
    opener = None
    for fence in fences:
        if opener is None:
            opener = fence
        elif fence["marks"].startswith(opener["marks"]) and not fence["language"].strip():
            add(*opener.span(), *fence.span())
            opener = None
    if opener:
        add(*opener.span(), len(text), len(text))
    return blocks


def splits_word(text: str, at: int) -> bool:
    pair = text[at - 1 : at + 1]
    return at > 0 and len(pair) == 2 and pair.isalnum() and not any(map(is_unspaced, pair))


def located(quotation: str, text: str, start: int = 0) -> tuple[int, int] | None:
    """Where it first stands as whole words, from `start` on."""
    spans = (one.span() for one in re.compile(re.escape(quotation)).finditer(text, start))
    return next((span for span in spans if quotation and not any(splits_word(text, at) for at in span)), None)


def found(written: str, text: str, start: int = 0) -> Span | None:
    """Where something that a model copied stands, whatever its spacing and case. Whole words are preferred."""
    pattern = r"\s*".join(map(re.escape, "".join(written.split())))
    spans = (
        [one.span() for flags in (0, re.I) for one in re.compile(pattern, flags).finditer(text, start)]
        if pattern
        else []
    )
    return min(spans, key=lambda span: any(splits_word(text, at) for at in span), default=None)


def elided(quotation: str) -> str:
    """A long quotation as the model writes it: its first and last words, on one line."""
    quotation = " ".join(quotation.split())
    if len(words := find_words(quotation)) <= _OPENING_WORDS + _CLOSING_WORDS:
        return quotation
    return quotation[: words[_OPENING_WORDS - 1].end()] + _ELLIPSIS + quotation[words[-_CLOSING_WORDS].start() :]


def expanded(written: str, text: str) -> Span | None:
    """What an elided quotation stands for. Half of its opening is enough to tell where it starts."""
    opening, _, closing = written.partition(_ELLIPSIS)
    ends = [len(opening), *(word.end() for word in reversed(find_words(opening)[_OPENING_WORDS // 2 - 1 :]))]
    if not (first := next(filter(None, (found(opening[:end], text) for end in ends)), None)):
        return None
    return first[0], (found(closing, text, first[1]) or first)[1]


def is_long(text: str, start: int, end: int) -> bool:
    """Whether an answer is more than a fact: many words, or a whole sentence or line of code."""
    words = len(text[start:end].split()) if not is_unspaced(text[start:end]) else (end - start) // 2
    if any(block.start <= start < block.end for block in code_blocks(text)):
        first, last = _line(text, start)[0], _line(text, end - 1)[1]
        return words > _LONGEST_FACT or (
            text[first:start].strip(" \t$>") == "" and text[end:last].strip()[:1] in ("", "#")
        )
    first, last = _sentences(text, start, end)
    rest = _ITEM.sub(lambda item: item[0][-1], text[first:last]).replace(text[start:end], "")
    return words > _LONGEST_FACT or (words >= _SHORTEST_SENTENCE and not any(map(str.isalpha, rest)))


def as_fact(text: str, start: int, end: int) -> Span:
    """With its words, brackets and inline code whole, and no loose mark at either end."""
    for name in _NAME.finditer(text):
        if name.start() < end and start < name.end():
            start, end = min(start, name.start()), max(end, name.end())
    if "\n" in text[start:end] and any(start < at < end for at in _boundaries(text)):
        return as_passage(text, start, end)
    for code in INLINE.finditer(text):
        if code.start() <= start < code.end() and end <= code.end() + 1:
            return code.span("answer")
        if code.start() < end and start < code.end():
            start, end = min(start, code.start()), max(end, code.end())

    def is_loose(mark: str) -> bool:
        quote = text[start:end]
        unpaired = any(mark in pair and quote.count(pair[0]) != quote.count(pair[1]) for pair in _PAIRS)
        return mark.isspace() or mark in ",;，。、；：" or unpaired or (mark == '"' and quote.count(mark) % 2 == 1)

    while end - start > 1 and (is_loose(text[start]) or text[start : start + 2] in (": ", ". ")):
        start += 1
    while end - start > 1 and (is_loose(text[end - 1]) or text[end - 1] == ":" or text[end - 2 : end] in (").", '".')):
        end -= 1
    return _balanced(text, start, end)


def as_passage(text: str, start: int, end: int) -> Span:
    """Whole sentences. Code comes as its whole block and a step with its whole list, each with what introduces it."""
    wholes = [*((block.start, block.end) for block in code_blocks(text)), *_lists(text)]
    start, end = _sentences(text, start, end)
    for first, last in sorted(wholes):
        is_code = not _ITEM.match(text, first)
        introduces = end <= first and not text[end:first].strip() and (is_code or text[:end].endswith((":", "：")))
        if introduces or (start < last and first < end and (is_code or _is_steps(text, first))):
            start, end = min(start, _introduction(text, first, wholes)), max(end, last)
    return _balanced(text, start, end)


def may_start_earlier(text: str, start: int) -> bool:
    """Whether a quotation opens its unit with code or a step, whose introduction is then in the unit before."""
    return not text[:start].strip() and bool(_is_steps(text, start) or any(x.start <= start for x in code_blocks(text)))


def may_go_on(text: str, start: int, end: int) -> bool:
    """Whether a quotation ends its unit in code or in steps, or with words that introduce some."""
    in_steps = any(last >= end and _is_steps(text, first) for first, last in _lists(text))
    in_code = any(block.end >= end and not text[block.code[1] : block.end].strip() for block in code_blocks(text))
    return not text[end:].strip() and (in_steps or in_code or text[start:end].endswith((":", "：")))


def fenced(quotation: str) -> str:
    """With the fence that a block of code lost where it was cut."""
    fences = [*_FENCE.finditer(quotation)]
    if len(fences) % 2 == 0:
        return quotation
    lost_opener = code_blocks(quotation)[:1] and code_blocks(quotation)[0].start < fences[0].start()
    return f"{fences[0]['marks']}\n{quotation}" if lost_opener else f"{quotation}\n{fences[-1]['marks']}"


def finished(text: str) -> str:
    """What was cut off in mid-sentence, without that sentence. If it has no other, without its last word."""
    last = _sentences(text, len(text) - 1, len(text))[0] if text else 0
    return text[:last].rstrip() or text.rpartition(" ")[0]


def _line(text: str, at: int) -> Span:
    return text.rfind("\n", 0, at) + 1, (text + "\n").index("\n", at)


def _boundaries(text: str) -> list[int]:
    return [one.start() for pattern in (_ITEM, _FENCE, _TABLE_ROW) for one in pattern.finditer(text)]


def _items(text: str) -> list[Span]:
    """Each runs to the next, or to a line that is not indented after a blank one."""
    code = code_blocks(text)
    starts = [one.start() for one in _ITEM.finditer(text) if not any(x.start <= one.start() < x.end for x in code)]
    stops = [*starts, *(gap.start() for gap in re.finditer(r"\n\s*\n(?=\S)", text)), len(text)]
    return [(start, len(text[: min(stop for stop in stops if stop > start)].rstrip())) for start in starts]


def _lists(text: str) -> list[Span]:
    lists: list[Span] = []
    for start, end in _items(text):
        joins = lists and not text[lists[-1][1] : start].strip()
        lists.append((lists.pop()[0] if joins else start, end))
    return lists


def _is_steps(text: str, start: int) -> bool:
    item = _ITEM.match(text, start)
    return bool(item and item["number"])


def _sentences(text: str, start: int, end: int) -> Span:
    """Those that the span touches. An item of a list or a row of a table counts as one, and so does a block of code."""
    wholes = [*((block.start, block.end) for block in code_blocks(text)), *_items(text)]
    wholes += [row.span() for row in _TABLE_ROW.finditer(text)]
    gaps = (gap.start() for gap in re.finditer(r"\n\s*\n", text))
    cuts = sorted({0, len(text), *gaps, *(at for whole in wholes for at in whole)})
    prose = (part for part in itertools.pairwise(cuts) if not any(a <= part[0] < b for a, b in wholes))
    parts = [*wholes, *((at + a, at + b) for at, stop in prose for a, b in sentence_spans(text[at:stop]))]
    touched = [part for part in parts if part[0] < end and start < part[1]] or [(start, end)]
    return min(part[0] for part in touched), max(part[1] for part in touched)


def _introduction(text: str, start: int, wholes: list[Span]) -> int:
    """Where the sentence before a block or a list starts, if it is prose."""
    before = len(text[:start].rstrip())
    if not before or any(first < before <= last <= start for first, last in wholes):
        return start
    return _sentences(text, before - 1, before)[0]


def _balanced(text: str, start: int, end: int) -> Span:
    """Widened to close any bracket that it opens, and to open any that it closes."""
    for pair in _PAIRS:
        opened: list[int] = []
        for mark in re.finditer(f"[{re.escape(pair)}]", text):
            if mark[0] == pair[0]:
                opened.append(mark.start())
            elif opened and (start <= (first := opened.pop()) < end) != (start <= mark.start() < end):
                start, end = min(start, first), max(end, mark.end())
    return start, end
