"""An answer with its passages and their sources, as Markdown in which a document's text stays text."""

import dataclasses
import re
import urllib.parse

from markdown_it import MarkdownIt

from ring_jax.answering.records import Answer, Passage
from ring_jax.corpus.records import Location
from ring_jax.corpus.text import quotes

_MARKUP = re.compile(
    r"(?P<code>(?<![`\\])`[^`\n]+`(?!`))|[\\`*\[<~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|(?<![^\s.)+-])[#>]"
)
_RULE = re.compile(r"^([ \t]*)(?=[|:=-][ \t|:=-]*$)", re.M)
"""Under a line of text, it would make that a heading or the head of a table."""
_ESCAPED = re.compile(r"\\([!-/:-@\[-`{-~])")
_BEFORE_A_PASSAGE = "\n\n> "
_RENDERER = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable("table")
_RENDERER.disable(["image", "link", "autolink", "reference"])


@dataclasses.dataclass(frozen=True)
class Citation:
    """The fields of OpenAI's `url_citation`. The indices are of the line that names the source."""

    start_index: int
    end_index: int
    title: str
    url: str


def as_text(text: str) -> str:
    """Code and lists are shown as such. Nothing becomes a link, a picture, a heading or HTML."""
    text, parts, at = re.sub(r"\r\n?", "\n", text), list[str](), 0
    for block in quotes.code_blocks(text):
        code, named = text[slice(*block.code)], re.match(r"\s*[`~]{3,}(\w*)", text[block.start : block.code[0]])
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        parts += _prose(text[at : block.start]), f"{fence}{named[1] if named else ''}\n{code}\n{fence}"
        at = block.end
    return "\n\n".join(filter(None, [*parts, _prose(text[at:])]))


def _prose(text: str) -> str:
    escaped = _RULE.sub(r"\1\\", _MARKUP.sub(lambda mark: mark["code"] or f"\\{mark[0]}", text.strip()))
    return re.sub(r"(?<=\S)\n(?=[^\n])", "  \n", escaped)


def _line(text: str) -> str:
    return _prose(" ".join(text.replace("`", "'").split())).replace("]", r"\]")


def with_grounds(answer: Answer) -> tuple[str, list[Citation]]:
    if not answer.evidence:
        return as_text(answer.answer) if answer.described else answer.answer, []
    text, citations = as_text(answer.answer), []
    for passage in answer.citations:
        quoted = (f"**{_line(passage.title)}**\n\n" if passage.title.strip() else "") + as_text(passage.content)
        text += _BEFORE_A_PASSAGE + quoted.replace("\n", "\n> ") + "\n\n"
        line, url = _source(passage)
        if passage.verified:
            citations.append(Citation(len(text), len(text) + len(line), passage.title or str(passage.source), url))
        text += line
    return text, citations


def _source(passage: Passage) -> tuple[str, str]:
    """The line that names it, and its address, which for a file is the file's id."""
    if not passage.verified:
        return "Not verified: this matches no passage of the documents, and may be invented.", ""
    location = passage.location or Location()
    name = _line(dataclasses.replace(location, url=None).within(passage.source))
    if not re.match(r"(?i)https?://", location.url or ""):
        return f"Source: {name}", urllib.parse.quote(str(passage.source))
    url = urllib.parse.quote(str(location.url), safe="%/:?#=&@+,;")
    return f"Source: [{name}]({url})", url


def without_grounds(reply: str) -> str:
    """The answer in a reply that a client has sent back as history."""
    answer, found, rest = reply.partition(_BEFORE_A_PASSAGE)
    return _ESCAPED.sub(r"\1", answer) if found and "\n\nSource: " in rest else reply


def as_html(answer: Answer) -> str:
    """For the page. What the base model wrote with no passage is Markdown already."""
    return _RENDERER.render(as_text(answer.answer) if answer.evidence or answer.described else answer.response)
