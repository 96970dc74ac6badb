"""Markdown and MDX, by way of HTML."""

import functools
import html
import re
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin

from ring_jax.corpus.readers import fields
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import dialects, elements, obsidian, tree
from ring_jax.corpus.readers.pages.front_matter import front_matter
from ring_jax.corpus.readers.pages.page import Page, markup_of
from ring_jax.corpus.readers.pages.source import Source
from ring_jax.corpus.text.blocks import Block
from ring_jax.corpus.text.quotes import code_blocks

MAX_BYTES = 2**25
WINDOW = 2**18
"""The parser's tokens take a hundred times the room of their text, so it sees about this many characters at once."""
_DEEPEST = 40
_URLS = ("canonical", "canonical_url", "canonicalurl", "url")
_REFERENCE = re.compile(r"^ {0,3}\[[^\]\n]+\]: *\S.*", re.M)
_CLOSED = re.compile(r"(?<!`)</([A-Za-z][\w.-]*)\s*>")
_FILE_NAME = re.compile(r"""\b(?:title|filename)=(["'])[^"'`]*\1""")
_DIRECTIVE = re.compile(r"\{(?P<name>[\w:-]+)\} *(?P<argument>.*)|mdx-code-block")
_OPTIONS = re.compile(r"(?:---\n(?:.*\n)*?---\n|(?::[\w-]+:.*\n)*)")
_OF_CODE = {"code", "code-block", "code-cell", "sourcecode", "math", "eval-rst", "doctest"}
# R Markdown and Quarto put a language where MyST puts a directive.
_LANGUAGES = {"r", "python", "julia", "bash", "sh", "sql", "js", "ojs", "css", "rcpp", "stan", "mermaid", "dot"}
_NO_TEXT = {"toctree", "include", "literalinclude", "image", "contents", "raw", "index", "autosummary"}
_ANCHOR = re.compile(r"\{#[^{}]*\}$")


def read(file: File) -> Page:
    text = markup_of(file, MAX_BYTES)
    declared, end = front_matter(text)
    blocks = markdown_blocks(obsidian.as_markdown(text[end:]), text.count("\n", 0, end) + 1, mdx=file.suffix == ".mdx")
    if isinstance(summary := declared.get("description"), str) and not any(one.text for one in blocks):
        blocks = markdown_blocks(summary)  # It is all that such a page shows.
    title = declared.get("title")
    heading = markdown_blocks(f"# {' '.join(str(title).split())}") if isinstance(title, str | int | float) else []
    url = next(filter(None, (fields.url(declared.get(name)) for name in _URLS)), None)
    return Page(blocks, "".join(block.text for block in heading), url=url)


def markdown_blocks(text: str, line: int | None = None, *, mdx: bool = False) -> list[Block]:
    """`line` is that of the file on which the text starts."""
    env: dict[str, Any] = {"mdx": mdx or _looks_like_mdx(text), "closed": set(_CLOSED.findall(text))}
    parser = _parser(env["mdx"])
    if len(text) > WINDOW:  # A link may be defined far below its use.
        for reference in _REFERENCE.finditer(text):
            parser.parse(reference[0], env)
    blocks = []
    for part, lines_before, tokens in _windows(text, parser, env):
        source = Source(part, line + lines_before) if line else None
        blocks += elements.blocks_of(tree.parse(f"<body>{_html(tokens, parser, env)}"), source)
    return blocks


def _looks_like_mdx(text: str) -> bool:
    """Docusaurus and others read `.md` files as MDX, in which indenting does not make code."""
    if not dialects.SIGN_OF_MDX.search(text):
        return False
    edges = [0, *(edge for block in code_blocks(text) for edge in (block.start, block.end)), len(text)]
    return any(dialects.SIGN_OF_MDX.search(text, *span) for span in zip(edges[::2], edges[1::2], strict=True))


@functools.cache
def _parser(mdx: bool) -> MarkdownIt:
    parser = (
        MarkdownIt("commonmark", {"maxNesting": _DEEPEST})
        .enable(["table", "strikethrough"])
        .disable(["code"] if mdx else [])
    )
    parser.use(deflist_plugin).use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    parser.block.ruler.disable("math_block")
    dialects.install(parser)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # No link is kept, let alone followed.
    parser.normalizeLink = parser.normalizeLinkText = lambda url: url  # type: ignore[method-assign, assignment]
    return parser


def _windows(text: str, parser: MarkdownIt, env: dict[str, Any]) -> Iterator[tuple[str, int, list[Token]]]:
    """Parts of the text that end between blocks, each with how many lines come before it, and its tokens."""
    start, lines_before, carried = 0, 0, ""
    while start < len(text):
        end = min(text.find("\n", start + WINDOW) + 1 or len(text), text.find(" ", start + 2 * WINDOW) + 1 or len(text))
        part = carried + text[start:end]
        tokens, borrowed, carried = parser.parse(part, env), carried, ""
        openers = [index for index, token in enumerate(tokens) if token.map and not token.level]
        if end < len(text) and openers:
            last, lines = tokens[openers[-1]], part.split("\n")
            first, after = last.map or (0, 0)
            if len(openers) > 1:  # The last block may be unfinished, so the next part starts with it.
                tokens, end = tokens[: openers[-1]], end - len("\n".join(lines[first:]))
            elif after >= len(lines) - 1 and (head := {"table_open": 2, "fence": 1}.get(last.type)):
                is_closed = head == 1 and after - first > last.content.count("\n") + 1
                carried = "" if is_closed else "\n".join(lines[first : first + head]) + "\n"
        yield part, lines_before - borrowed.count("\n"), tokens
        start, lines_before = end, lines_before + text.count("\n", start, end)


def _html(tokens: Sequence[Token], parser: MarkdownIt, env: dict[str, Any], lines_before: int = 0) -> str:
    parts = []
    for token in tokens:
        if token.level + token.nesting >= _DEEPEST:  # The parser has dropped what lies in it.
            raise RecursionError
        line = lines_before + token.map[0] + 1 if token.map else 0
        parts.append(
            f'<wbr ring-line="{line}"/>' if token.type in ("html_block", "code_block", "inline") and line > 0 else ""
        )
        if token.type == "inline":
            inline = "".join(_inline(token.children or [], line))
            parts.append(_ANCHOR.sub("", inline) if inline.endswith("}") else inline)
        elif token.type == "fence":
            parts.append(_fence(token, parser, env, line))
        elif token.type == "code_block":
            parts.append(f"<pre>{html.escape(token.content)}</pre>")
        elif token.type in ("html_block", "markup"):
            parts.append(token.content)
        else:
            attributes = "".join(f' {name}="{value}"' for name, value in token.attrs.items())
            parts.append(f"</{token.tag}>" if token.nesting < 0 else f"<{token.tag}{attributes}>")
    return "".join(parts)


def _fence(token: Token, parser: MarkdownIt, env: dict[str, Any], line: int) -> str:
    """MyST's directives are fences too, and most of them hold Markdown."""
    info, body, (first, after) = token.info.strip(), token.content, token.map or (0, 0)
    language, start = (
        " ".join([*re.findall(r"^[\w+#-]+", info), *(one[0] for one in _FILE_NAME.finditer(info))]),
        line + 1,
    )
    if directive := _DIRECTIVE.fullmatch(info):
        name, argument, options = directive["name"] or "", directive["argument"] or "", _OPTIONS.match(body)
        body, start = body[options.end() :] if options else body, start + (options[0].count("\n") if options else 0)
        if name in _NO_TEXT:
            return "<template></template>"
        if name.lower() not in _OF_CODE | _LANGUAGES:
            title = html.escape("" if name == "figure" else dialects.label(name, argument))
            tag = "summary" if body.strip() else "p"
            return f'<{tag} ring-line="{line}">{title}</{tag}>' + _html(parser.parse(body, env), parser, env, start - 1)
        language = name if name in _LANGUAGES else "".join(re.findall(r"^[\w+#-]+", argument))
    notes = (
        f'ring-line="{start}" ring-fences="{line} {line + after - first - 1}" ring-language="{html.escape(language)}"'
    )
    return f"<pre {notes}>{html.escape(body)}</pre>"


def _inline(tokens: Sequence[Token], line: int) -> Iterator[str]:
    literal = _not_emphasis(tokens)
    for index, token in enumerate(tokens):
        if token.type in ("softbreak", "hardbreak"):
            line += bool(line)
            yield ("<br>" if token.type == "hardbreak" else "\n") + f'<wbr ring-line="{line}"/>'
        elif token.type == "html_inline":
            line += token.content.count("\n") if line else 0
            yield token.content
        elif token.type == "code_inline":
            yield f"<code>{html.escape(token.content)}</code>"
        elif token.type == "link_open":
            yield '<a href="#">' if str(token.attrs["href"]).startswith("#") else "<a>"
        elif token.type == "image":
            yield f'<img alt="{html.escape(token.content)}">'
        elif index in literal:
            yield token.markup
        elif token.nesting:
            yield f"<{'/' if token.nesting < 0 else ''}{token.tag}>"
        else:
            around = token.markup if token.type.startswith("math") else ""
            yield html.escape(f"{around}{token.content}{around}")


def _not_emphasis(tokens: Sequence[Token]) -> set[int]:
    """The marks in `2*3*4`, `*.py or src/*.md` and `__init__`, without which these would say something else."""
    literal: set[int] = set()
    for index, token in enumerate(tokens[:-2]):
        if token.type in ("em_open", "strong_open") and tokens[index + 2].nesting < 0:
            before = tokens[index - 1].content[-1:] if index and tokens[index - 1].type == "text" else ""
            is_product = token.markup == "*" and before.isascii() and before.isalnum()
            after = "".join(one.content for one in tokens[index + 3 : index + 4])
            is_glob = token.markup == "*" and re.match(r"\.[a-z]", after)
            if is_product or is_glob or (token.markup == "__" and re.fullmatch("[a-z_]+", tokens[index + 1].content)):
                literal |= {index, index + 2}
    return literal
