"""Where a quotation may start and end."""

import re

from ring_jax.corpus.words import is_unspaced

# As in CommonMark, a block that is never closed runs to the end of the text.
FENCED = re.compile(r"^ *(`{3,}+|~{3,}+)[^`\n]*\n(?P<answer>(?s:.*?))(?:\Z|\n?^ *\1[`~]* *$)", re.M)
INLINE = re.compile(r"(?<!`)`(?P<answer>[^`\n]+)`")
_PAIRS = ("()", "[]", "“”", "（）", "《》")


def splits_word(text: str, at: int) -> bool:
    pair = text[at - 1 : at + 1]
    return at > 0 and len(pair) == 2 and pair.isalnum() and not any(map(is_unspaced, pair))


def whole(text: str, start: int, end: int) -> tuple[int, int]:
    """Code is quoted whole: a block that the span touches, or inline code that it cuts. Prose loses loose ends."""
    blocks = [found.span("answer") for found in FENCED.finditer(text) if found.start() < end and start < found.end()]
    if blocks := [(first, last) for first, last in blocks if first < last]:
        return blocks[0][0], blocks[-1][1]
    for found in INLINE.finditer(text):
        if found.start() <= start and end <= found.end() + 1:
            return found.span("answer")
        if found.start() < end and start < found.end():
            start, end = min(start, found.start()), max(end, found.end())

    def is_loose(mark: str) -> bool:
        quote = text[start:end]
        unpaired = any(mark in pair and quote.count(pair[0]) != quote.count(pair[1]) for pair in _PAIRS)
        return mark.isspace() or mark in ",;:，。、；：" or unpaired or (mark == '"' and quote.count(mark) % 2 == 1)

    while end - start > 1 and is_loose(text[start]):
        start += 1
    while end - start > 1 and (is_loose(text[end - 1]) or (text[end - 1] == "." and text[end - 2] in ')"”')):
        end -= 1
    return start, end
