"""Text and Markdown files as runs of formats 1 and 2 read them: cut at headings, and otherwise taken as prose.

Such a run must get the same units again, so what this gives must not change.
"""

import dataclasses
import itertools
import re

import markdown_it

from ring_jax.corpus.records import Document

# A rule can open a file too, so every line of front matter must look like YAML or TOML.
_KEY, _MORE = r"""["']?[\w.-]+(?: [\w.-]+){0,2}["']? *[:=].*\n""", r"(?:[ \t#\[\]].*|- .*)?\n"
FRONT_MATTER = re.compile(rf"\s*(?:---|\+\+\+) *\n((?:\n|#.*\n)*+{_KEY}(?>{_KEY}|{_MORE})*+)(?:---|\.\.\.|\+\+\+) *\n")
FRONT_TITLE = re.compile(r"""^title *[:=] *(["']?)(\S.*?)\1 *$""", re.M | re.I)
_OPENING_HEADING = re.compile(r"\s*# +(\S.*)\n")
_PARSER = markdown_it.MarkdownIt().disable(["inline", "text_join"])


class MarkdownDocument(Document):
    """Its units are cut at its headings, and carry them in their titles."""


def text_document(name: str, stem: str, text: str, *, markdown: bool) -> Document:
    """The title is the front matter's, or else a lone opening `# ` heading, or else `stem`."""
    title = None
    if markdown and (front := FRONT_MATTER.match(text)):
        named = FRONT_TITLE.search(front[1])
        title, text = named[2] if named and named[2][0] not in "|>" else None, text[front.end() :]
    if (heading := _OPENING_HEADING.match(text)) and title in (None, heading[1].strip()):
        rest = text[heading.end() :]
        if not (markdown and any(depth == 1 for depth, *_ in _headings(rest))):  # Or it is one chapter of several.
            title, text = heading[1].strip(), rest
    return (MarkdownDocument if markdown else Document)(name, title or stem, text.strip())


def _headings(text: str) -> list[tuple[int, str, int, int]]:
    """The depth, the words, and the range of lines of each."""
    return [
        (int(token.tag[1]), inline.content, token.map[0], token.map[1])
        for token, inline in itertools.pairwise(_PARSER.parse(text))
        if token.type == "heading_open" and token.level == 0 and token.map
    ]


def sections(document: Document) -> list[Document]:
    """Every heading ends up in a title or, if nothing stands under it, as text."""
    if not isinstance(document, MarkdownDocument):
        return [document]
    headings, lines = _headings(document.text), document.text.split("\n")
    found: list[Document] = []
    path: dict[int, str] = {}
    for (depth, name, _, start), (following, _, end, _) in zip(
        [(0, document.title, 0, 0), *headings], [*headings, (0, "", len(lines), 0)], strict=True
    ):
        path = {above: path[above] for above in path if above < depth} | {depth: " ".join(name.split())}
        text = "\n".join(lines[start:end]).strip() or (name if depth and following <= depth else "")
        if text:
            found.append(dataclasses.replace(document, title=" > ".join(filter(None, path.values())), text=text))
    return found or [document]
