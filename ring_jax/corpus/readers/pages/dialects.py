"""Rules that teach markdown-it the markup of MDX, Docusaurus, MkDocs, MyST, Hugo and Jekyll, so that it is not text."""

import collections
import html
import re

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.rules_block import StateBlock, html_block, reference, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from ring_jax.corpus.text.blocks import cells
from ring_jax.corpus.text.quotes import INLINE

_LONGEST_TAG = 2**14
_IN_SCRIPT = re.compile(r"""/\*.*?\*/|`[^`]*`|"[^"\n]*"|(?<!\w)'[^'\n]*'|[{}]""", re.S)
_TAG_NAME = re.compile(r"</?(?P<name>[A-Za-z][\w.-]*+)?(?=[\s/>])")
_ATTRIBUTE = re.compile(
    r"""\s*(?:(?P<end>/?>)|(?=\{)|(?P<name>[\w:@.-]+)"""
    r"""(?:=(?:(?P<value>"[^"]*"|'[^']*')|[\w.%#-]*))?)"""
)
_NAMING = ("label", "title", "summary", "header", "heading", "caption")
_COMPONENT = re.compile(r"[A-Z]\w*[a-z][\w.]*|")
_LEFT_TO_HTML = {"table", "thead", "tbody", "tr", "td", "th", "pre", "script", "style", "svg"}
_ALSO_WORDS = {"address", "base", "dir", "header", "input", "link", "option", "param", "section", "summary", "table"}
_NEED_NO_END = {*block_names, "br", "img", "wbr"} - {"title", "iframe", "head", "noframes", "body", "html"}
_NEED_NO_END -= _ALSO_WORDS
_SWALLOW = {"script", "style", "title", "textarea", "iframe", "noscript", "template", "select", "button", "svg", "head"}
_SWALLOW |= {"video", "audio", "object", "canvas"}

_TEMPLATE = r"\{%.{0,500}?%\}|\{\{[<%].{0,500}?[>%]\}\}|\{: [^}\n]{0,500}\}"
_STYLE = r"\{ ?[#.][A-Za-z][\w-]*(?: [^}\n]*)?\}"  # It follows a span or ends a line, as `{{.Name}}` does not.
_INLINE_MARKUP = re.compile(
    rf"{_TEMPLATE}|(?<=[\])`*_]){_STYLE}|(?<![{{$]){_STYLE}(?= *$)|\{{[a-z][\w:-]*\}}(?=`)", re.M
)
_HIGHLIGHT = re.compile(
    r"\{(?:%-?|\{<) *highlight +\"?(?P<language>[\w+#-]+).*\} *\n"
    r"(?P<code>(?:.*\n){0,2000}?)[ \t]*\{(?:%-? *end|\{< */ *)highlight\b[^}\n]*\}\}? *$",
    re.M,
)
_STRING = re.compile(r"""\{(["'`])([^"'`]*)\1\}""")
_MARKUP_LINE = re.compile(
    rf"(?:{_TEMPLATE}|\(\S+\)=|\[\[?_?(?i:toc)_?\]\]?|-+8<-+.*|\[!(?P<alert>[A-Za-z]+)\]"
    r"|:{3,} *(?:\{?(?P<kind>[\w.-]+)\}?(?:\[(?P<bracketed>.*)\]|\{.*\})? *(?P<title>.*)"
    r"(?:\n *:[\w-]+:(?: .*)?)*|\{.*\})?"
    r")[ \t]*$",
    re.M,
)
_INDENTED = re.compile(
    r'(?:!!!|\?\?\?\+?) +(?P<kind>[a-z][\w -]*?) *(?:"(?P<title>.*)")? *$|===[+!]* +"(?P<tab>.*)" *$', re.M
)
_IMPORT = re.compile(r"""import\s+(?:[\w\s,*{}$]{1,2000}?\sfrom\s+)?(["']).*\1;?[ \t]*$""", re.M)
_EXPORT = re.compile(r"export +(?:const|let|var|default|function|async|\{)")
_ALARMS = ("warning", "danger", "caution", "deprecated")
SIGN_OF_MDX = re.compile(r"""^ {0,3}</[A-Z]\w*[a-z]\w*>$|^import .* from ["']""", re.M)


def install(parser: MarkdownIt) -> None:
    """The parser's `env` must say whether the file is `mdx`, and which tags are `closed` in it."""
    interrupts = ["paragraph", "reference", "blockquote"]
    parser.block.ruler.before("fence", "highlight", _highlighted, {"alt": interrupts})
    parser.block.ruler.before("fence", "markup", _markup_lines, {"alt": interrupts})
    parser.block.ruler.before("fence", "indented", _indented_body, {"alt": interrupts})
    parser.block.ruler.at("table", _whole_table, {"alt": ["paragraph", "reference"]})
    parser.block.ruler.at("html_block", _real_html, {"alt": interrupts})
    parser.block.ruler.at("reference", _link_address)
    parser.inline.ruler.before("html_inline", "markup", _inline_markup)


def label(kind: str | None, title: str | None) -> str:
    """Of a box such as a tip. Its kind matters only if it is an alarm."""
    return title or (kind.capitalize() if kind and kind.lower() in _ALARMS else "")


def _expression_end(text: str, start: int) -> int | None:
    depth = 0
    for found in _IN_SCRIPT.finditer(text, start, text.rfind("}", start, start + _LONGEST_TAG) + 1):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.end()
    return None


def _tag(text: str, start: int) -> tuple[str, dict[str, str], int] | None:
    """The name, the attributes that are strings, and the end of a tag of HTML or JSX."""
    if not (opening := _TAG_NAME.match(text, start)):
        return None
    attributes: dict[str, str] = {}
    at = opening.end()
    while found := _ATTRIBUTE.match(text, at, start + _LONGEST_TAG):
        if found["end"]:
            return (
                (opening["name"] or "", attributes, found.end())
                if opening["name"] or found.start("end") == at == opening.end()
                else None
            )
        if found["value"]:
            attributes[found["name"]] = found["value"][1:-1]
        at = found.end()
        if text.startswith("{", at) and not (at := _expression_end(text, at) or 0):
            break
    return None


def _as_html(name: str, tag: str) -> str:
    """A component leaves only a mark, which keeps the text on its two sides apart for `Source`."""
    if _COMPONENT.fullmatch(name):
        return "<wbr/>"
    return f"<{'/' if tag.startswith('</') else ''}{name}{'/' if tag.endswith('/>') else ''}>" if "={" in tag else tag


def _only_tags(text: str, at: int, is_mdx: bool) -> tuple[int, str, str] | None:
    """The end, the HTML and the label of lines that hold nothing but tags and expressions."""
    kept, title = "", ""
    while text[at : at + 1] not in ("\n", ""):
        if text[at] in " \t":
            at += 1
        elif text[at] == "{" and (is_mdx or text.startswith("{/*", at)) and (end := _expression_end(text, at)):
            at = end
        elif (tag := _tag(text, at)) and (_COMPONENT.fullmatch(tag[0]) or (is_mdx and tag[0] not in _LEFT_TO_HTML)):
            name, attributes, end = tag
            if _COMPONENT.fullmatch(name):
                title = title or next((attributes[one] for one in _NAMING if one in attributes), "")
            kept, at = kept + _as_html(name, text[at:end]), end
        else:
            return None
    return at, kept, title


def _script_end(text: str, start: int, is_mdx: bool) -> int | None:
    """Of an import, or of an export, which runs to a blank line outside its braces."""
    if found := _IMPORT.match(text, start):
        return found.end()
    if not (is_mdx and _EXPORT.match(text, start)):
        return None
    at = start
    while found := re.compile(r"\{|\n[ \t]*\n|\n?\Z").search(text, at):
        if found[0] != "{":
            return found.start()
        at = _expression_end(text, found.start()) or found.end()
    return None


def _markup_lines(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    text, start, is_mdx = state.src, state.bMarks[line] + state.tShift[line], state.env["mdx"]
    if state.is_code_block(line) or text[start : start + 1] not in "<{([-:ie":
        return False
    kept = title = ""
    if found := _MARKUP_LINE.match(text, start):
        end = found.end()
        title = label(found["kind"] or found["alert"], found["bracketed"] or found["title"])
    elif tags := _only_tags(text, start, is_mdx):
        end, kept, title = tags
        if silent and not text.startswith("</", start) and not title and not is_mdx:
            return False
    elif silent or state.level or not (end := _script_end(text, start, is_mdx) or 0):
        return False
    if (after := line + text.count("\n", start, end) + 1) > end_line:
        return False
    if not silent:
        token = state.push("markup", "", 0)
        token.map, token.content, state.line = [line, after], kept, after
        _push_label(state, line, title)
    return True


def _indented_body(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """MkDocs indents what a note or a tab holds, which would make it code."""
    if state.is_code_block(line) or not (found := _INDENTED.match(state.src, state.bMarks[line] + state.tShift[line])):
        return False
    if not silent:
        indent, limit, inside = state.blkIndent, state.lineMax, state.sCount[line] + 4
        outside = (at for at in range(line + 1, end_line) if not state.isEmpty(at) and state.sCount[at] < inside)
        end = next(outside, end_line)
        state.push("box_open", "div", 1).map = [line, end]
        _push_label(state, line, label(found["kind"], found["title"] or found["tab"]))
        state.blkIndent, state.lineMax = inside, end
        state.md.block.tokenize(state, line + 1, end)
        state.blkIndent, state.lineMax, state.line = indent, limit, end
        state.push("box_close", "div", -1)
    return True


def _highlighted(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """Jekyll and Hugo have a fence of their own for code."""
    if state.is_code_block(line) or not (found := _HIGHLIGHT.match(state.src, state.bMarks[line] + state.tShift[line])):
        return False
    if (after := line + found["code"].count("\n") + 2) > end_line:
        return False
    if not silent:
        token = state.push("fence", "code", 0)
        token.info, token.content = found["language"], state.getLines(line + 1, after - 1, state.sCount[line], True)
        token.map, state.line = [line, after], after
    return True


def _real_html(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """A line may open with a placeholder, and an unclosed `<title>` or `<iframe>` would hide the rest of the page."""
    text, start = state.src, state.bMarks[line] + state.tShift[line]
    if tag := _tag(text, start):
        name, _, end = tag
        is_closed = name in state.env["closed"]
        if is_closed and name.lower() in _SWALLOW:  # But perhaps only in an example, or as another element.
            following = re.compile(rf"(?<!`)(</{name}\s*>)|^ *```|^<{name}\b", re.M).search(text, end)
            is_closed = not following or bool(following[1])
        if _is_placeholder(name, text[start:end], is_closed):
            return False
    return html_block(state, line, end_line, silent)


def _link_address(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """A short footnote looks like one, and would be dropped."""
    is_note = state.src.startswith("[^", state.bMarks[line] + state.tShift[line])
    return not is_note and reference(state, line, end_line, silent)


def _whole_table(state: StateBlock, line: int, end_line: int, silent: bool) -> bool:
    """A bar in a cell's code shifts the rest of its row, and the parser drops the cells that are then too many."""
    before = len(state.tokens)
    if not table(state, line, end_line, silent):
        return False
    rows: dict[int, list[Token]] = collections.defaultdict(list)
    for token in state.tokens[before:]:
        if token.type == "inline" and token.map:
            rows[token.map[0]].append(token)
    for at, tokens in rows.items():
        if len(cells(row := state.src[state.bMarks[at] + state.tShift[at] : state.eMarks[at]])) > len(tokens):
            own = cells(INLINE.sub(lambda code: code[0].replace("\\|", "|").replace("|", "\\|"), row))
            own[len(tokens) - 1 :] = [" | ".join(own[len(tokens) - 1 :])]
            for token, text in zip(tokens, own + [""] * len(tokens), strict=False):
                token.content = text
    return True


def _push_label(state: StateBlock, line: int, title: str) -> None:
    if title:
        state.push("label_open", "summary", 1).attrs = {"ring-line": line + 1}
        token = state.push("inline", "", 0)
        token.content, token.children = title, []
        state.push("label_close", "summary", -1)


def _inline_markup(state: StateInline, silent: bool) -> bool:
    text, start, kept = state.src, state.pos, "<wbr/>"
    if text[start] == "<" and (tag := _tag(text, start)):
        name, _, end = tag
        whole = text[start:end]
        may_hold_blocks = name in _ALSO_WORDS or (name and _COMPONENT.fullmatch(name))
        is_closed = name in state.env["closed"] if may_hold_blocks else f"</{name}>" in text
        kept = html.escape(whole) if _is_placeholder(name, whole, is_closed) else _as_html(name, whole)
    elif text[start] != "{":
        return False
    elif found := _INLINE_MARKUP.match(text, start):
        end = found.end()
    elif state.env["mdx"] and (found := _STRING.match(text, start)):
        end, kept = found.end(), f"<span>{html.escape(found[2])}</span>"
    elif not (text.startswith("{/*", start) and (end := _expression_end(text, start) or 0)):
        return False
    if end > state.posMax:
        return False
    if not silent:
        state.push("html_inline", "", 0).content = kept
    state.pos = end
    return True


def _is_placeholder(name: str, tag: str, is_closed: bool) -> bool:
    """As in `<your name>` or `List<String>`, which a browser would hide."""
    if tag.startswith("</") or tag.endswith("/>") or name.lower() in _NEED_NO_END:
        return False
    return not is_closed and ("=" not in tag or name.lower() in _SWALLOW)
