"""Obsidian's additions to Markdown, as its reader sees them. Every line keeps its number."""

import re

from ring_jax.corpus.text.quotes import INLINE, code_blocks

_MARKS = re.compile(
    r"(?P<comment>(?<![\w%])%%(?!%)(?:[^%]|%(?!%))*+%%(?![\w%]))"
    r"|(?P<embed>!\[\[[^\[\]\n]+\]\])"
    r"|(?<![\w\]\[])\[\[(?P<target>(?![\d\W]+\]\])(?:[^\W]|#)[^\[\]|\n]*?)(?:\\?\|(?P<text>[^\[\]\n]+))?\]\](?![(\[\]])"
    r"|(?P<block>(?:^| )\^[A-Za-z0-9-]{3,}[ \t]*$)"
    r"|(?<![\w=])==(?P<marked>[^\s=](?:[^=\n]*[^\s=])?)==(?![\w=])"
    r"|(?<=>)[ \t]*\[!(?P<callout>\w+)\][+-]?[ \t]*(?P<title>.*)",
    re.M,
)


def as_markdown(text: str) -> str:
    if not _MARKS.search(text):
        return text
    masked = [*text]
    for start, end in [
        *((one.start, one.end) for one in code_blocks(text)),
        *(x.span() for x in INLINE.finditer(text)),
    ]:
        masked[start:end] = "\0" * (end - start)
    parts, at = list[str](), 0
    for mark in _MARKS.finditer("".join(masked)):
        own = {name: text[slice(*mark.span(name))] for name, value in mark.groupdict().items() if value is not None}
        parts += text[at : mark.start()], _shown(own) + "\n" * text.count("\n", *mark.span())
        at = mark.end()
    return "".join([*parts, text[at:]])


def _shown(mark: dict[str, str]) -> str:
    if "callout" in mark:
        return f" {mark['callout'].capitalize()}:" + (f" {as_markdown(mark['title'])}  " if mark["title"] else "")
    page, _, heading = mark.get("target", "").partition("#")
    link = " > ".join(name for name in (page.rpartition("/")[2], heading) if name and not name.startswith("^"))
    return mark.get("text") or mark.get("marked") or link
