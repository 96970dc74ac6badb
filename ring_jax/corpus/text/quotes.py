"""Where a quotation may start and end."""

import dataclasses
import re

from ring_jax.corpus.text.words import is_unspaced

INLINE = re.compile(r"(?<!`)`(?P<answer>[^`\n]+)`")
# A longer run of tildes underlines a heading in reStructuredText. A unit may be a part of a file, which a Markdown
# parser would misread.
_FENCE = re.compile(r"^[ \t>]*+(?:(?:[-*+]|\d+[.)]) ++)?(?P<marks>`{3,}+|~~~(?!~))(?P<language>[^`\n]*+)$", re.M)
_PAIRS = ("()", "[]", "“”", "（）", "《》")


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
    spans = (found.span() for found in re.compile(re.escape(quotation)).finditer(text, start))
    return next((span for span in spans if quotation and not any(splits_word(text, at) for at in span)), None)


def whole(text: str, start: int, end: int) -> tuple[int, int]:
    """Code is quoted whole: the block that holds most of the span, or inline code that it cuts."""
    shared = {block: min(end, block.end) - max(start, block.start) for block in code_blocks(text)}
    if shared and shared[block := max(shared, key=shared.__getitem__)] > 0:
        return block.code
    for found in INLINE.finditer(text):
        if found.start() <= start < found.end() and end <= found.end() + 1:
            return found.span("answer")
        if found.start() < end and start < found.end():
            start, end = min(start, found.start()), max(end, found.end())

    def is_loose(mark: str) -> bool:
        quote = text[start:end]
        unpaired = any(mark in pair and quote.count(pair[0]) != quote.count(pair[1]) for pair in _PAIRS)
        return mark.isspace() or mark in ",;，。、；：" or unpaired or (mark == '"' and quote.count(mark) % 2 == 1)

    while end - start > 1 and (is_loose(text[start]) or text[start : start + 2] in (": ", ". ")):
        start += 1
    while end - start > 1 and (is_loose(text[end - 1]) or text[end - 1] == ":" or text[end - 2 : end] in (").", '".')):
        end -= 1
    return start, end
