"""reStructuredText, by way of HTML. Sphinx is not needed, and nothing that a file names is opened or run."""

import collections
import contextlib
import html
import re
from collections.abc import Iterator
from typing import Any

from docutils import frontend, nodes, utils
from docutils.parsers import rst
from docutils.parsers.rst import directives, roles

from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import elements, tree
from ring_jax.corpus.readers.pages.dialects import label
from ring_jax.corpus.readers.pages.page import MAX_TREE_BYTES, Page, markup_of
from ring_jax.corpus.readers.pages.source import Source

_OF_DOCUTILS = {"table", "list-table", "csv-table", "replace", "unicode", "parsed-literal", "line-block"}
_OF_DOCUTILS |= {"note", "tip", "hint", "important", "attention", "warning", "caution", "danger", "error"}
_OF_CODE = re.compile(r"code(?:-block|-tab)?|sourcecode|doctest|testcode|testoutput|ipython|math|prompt|productionlist")
_NO_TEXT = re.compile(
    r"toctree|contents|sectnum|(?:literal)?include|image|index|meta|role|default-\w+|highlight|(?:py:)?(?:current)?module"
    r"|test(?:setup|cleanup)|autosummary|tabularcolumns|(?:section|module|code)author|header|footer|title|raw|date"
)
_NO_TITLE = re.compile(r"figure|container|only|ifconfig|rst-class|cssclass|grid|automodule")
_OBJECT = re.compile(
    r"(?:\w+:)?(?:auto)?(?:function|class|(?:class|static)?method|attribute|property|data|exception|decorator|option"
    r"|envvar|confval|type|member|macro|describe)"
)
_VERSIONS = {
    "versionadded": "Added in version",
    "versionchanged": "Changed in version",
    "versionremoved": "Removed in version",
    "deprecated": "Deprecated since version",
    "seealso": "See also",
}
_WORDY_ROLES = {"ref", "doc", "term", "abbr", "dfn", "emphasis", "strong", "guilabel", "menuselection", "download"}
_NUMBERED_ROLES = {"pep": "PEP ", "rfc": "RFC ", "issue": "#", "pr": "#", "sup": "^", "superscript": "^", "sub": ""}
_LITERAL_ROLES = {"code", "literal", "file", "samp", "math", "kbd", "command", "regexp"}
_TARGET = re.compile(r"(?<=\S)\s+<[^<>]*>$")
_TAGS = {
    **dict.fromkeys(("paragraph", "line", "caption", "attribution"), "p"),
    **dict.fromkeys(("literal_block", "doctest_block"), "pre"),
    **dict.fromkeys(("definition_list", "field_list", "option_list"), "dl"),
    **dict.fromkeys(("term", "field_name", "option_group", "title", "rubric", "label"), "dt"),
    **{"bullet_list": "ul", "enumerated_list": "ol", "list_item": "li", "literal": "code"},
    **{"table": "table", "thead": "thead", "row": "tr", "entry": "td"},
}
_LEFT_OUT = {"comment", "substitution_definition", "footnote_reference", "transition", "colspec", "pending", "image"}
_OF_THE_BUILD = {"orphan", "tocdepth", "nosearch", "nocomments"}


def read(file: File) -> Page:
    text = markup_of(file, MAX_TREE_BYTES)
    settings = frontend.get_default_settings(rst.Parser)
    settings.report_level = settings.halt_level = 5
    settings.file_insertion_enabled = settings.raw_enabled = False
    settings.line_length_limit = MAX_TREE_BYTES
    document = utils.new_document(file.name, settings)
    with _knowing_every_name():
        rst.Parser().parse(text, document)
    markup = "".join(_html(document, document, text.split("\n"), 0))
    return Page(elements.blocks_of(tree.parse(f"<body>{markup}"), Source(text)))


@contextlib.contextmanager
def _knowing_every_name() -> Iterator[None]:
    """Projects define their own directives and roles. Like Sphinx, this swaps docutils' look-ups while it parses."""
    directive, role = directives.directive, roles.role
    directives.directive = lambda name, *rest: directive(name, *rest) if name in _OF_DOCUTILS else (_Directive, [])
    roles.role = lambda *_: (_role, [])
    try:
        yield
    finally:
        directives.directive, roles.role = directive, role


def _role(name: str, written: str, text: str, *_: Any) -> tuple[list[nodes.Node], list[nodes.Node]]:
    shown = utils.unescape(text, restore_backslashes=name == "math")
    if name not in _LITERAL_ROLES:  # A cross-reference, which `~` cuts to its last name.
        shown = _TARGET.sub("", shown).lstrip("!/" if name == "doc" else "!")
        shown = shown.rpartition(".")[2].lstrip("~") if re.match(r"~\.?[^\W\d]", shown) else shown
    is_words = name in _WORDY_ROLES or name in _NUMBERED_ROLES or not name
    node = nodes.inline(written, _NUMBERED_ROLES.get(name, "") + shown, written=shown)
    return [node if is_words else nodes.literal(written, "", node)], []


class _Directive(rst.Directive):
    has_content, optional_arguments, final_argument_whitespace = True, 1, True
    option_spec = collections.defaultdict(lambda: directives.unchanged, name=directives.unchanged)  # noqa: RUF012

    def run(self) -> list[nodes.Node]:
        name, argument, body = self.name.lower(), "".join(self.arguments), "\n".join(self.content)
        if _NO_TEXT.fullmatch(name):
            return [nodes.image()]
        if _OF_CODE.fullmatch(name):
            language, _, rest = ("", "", argument) if name == "math" else argument.partition("\n")
            code = "\n\n".join(filter(None, (rest, body)))
            block = nodes.literal_block(code, code, language=language)
            block.line = self.lineno + 1 if rest else self.content_offset + 1
            return [block]
        box = nodes.container()
        if _OBJECT.fullmatch(name) and argument:
            if name.startswith("auto") and not body:  # Its text is in the program.
                return [nodes.image()]
            box["object"] = argument.partition("\n")[0].partition("(")[0].strip()
            box += nodes.term(argument, "", nodes.literal(argument, argument))
        elif name in _VERSIONS or (argument and not _NO_TITLE.fullmatch(name)):
            box += (nodes.rubric if body else nodes.paragraph)(name, "", *self._title(name, argument))
        for title in box.children:
            title.line = self.lineno
        self.state.nested_parse(self.content, self.content_offset, box)
        return [box]

    def _title(self, name: str, argument: str) -> Iterator[nodes.Node]:
        if name in _VERSIONS:
            version, _, argument = (
                ("", "", argument) if name == "seealso" else argument.replace("\n", " \n", 1).partition(" ")
            )
            yield nodes.inline("", f"{_VERSIONS[name]} {version}".strip() + (":" if argument else ""), written=name)
            yield nodes.Text(" ")
        yield from self.state.inline_text(argument, self.lineno)[0]


def _html(node: Any, document: nodes.document, lines: list[str], level: int) -> Iterator[str]:
    if isinstance(node, nodes.Text):
        yield html.escape(node.astext())
        return
    kind, children = node.tagname, node.children
    attributes: dict[str, Any] = {"ring-line": _line(node, lines)}
    tag = _TAGS.get(kind, "span" if isinstance(node, nodes.TextElement) else "div")
    if kind in _LEFT_OUT or (kind == "field" and node[0].astext() in _OF_THE_BUILD):
        tag, children = "template", []
    elif kind == "system_message":  # What could not be parsed is kept as it was typed.
        children = [child for child in children if child.tagname == "literal_block" and node["level"] > 2]
    elif kind == "substitution_reference":
        attributes["ring-source"] = f"|{node.astext()}|"
        children = [nodes.Text(document.substitution_defs.get(node["refname"], node).astext())]
    elif kind == "title":
        tag = {"section": f"h{min(level, 6)}", "table": "caption"}.get(node.parent.tagname, tag)
    elif kind in ("option", "classifier") and node.parent[0] is not node:
        yield '<span ring-source=" ">, </span> '
    elif kind == "option_argument":
        yield node.get("delimiter", " ")
    elif kind == "table":
        attributes["ring-header"] = "yes" if node.next_node(nodes.thead) else "no"
    elif kind == "entry":
        attributes |= {"colspan": node.get("morecols", 0) + 1, "rowspan": node.get("morerows", 0) + 1}
    elif "object" in node:
        tag = "dl"
    elif kind == "term" and "object" in node.parent:
        attributes |= {"class": "sig", "id": node.parent["object"]}
    attributes |= {"ring-source": node["written"]} if "written" in node else {}
    attributes |= {"start": node.get("start"), "ring-language": node.get("language")}
    written = "".join(f' {name}="{html.escape(str(value))}"' for name, value in attributes.items() if value)
    is_wrapper = kind in ("tgroup", "tbody", "definition_list_item", "field", "option_list_item") and tag == "div"
    yield "" if is_wrapper else f"<{tag}{written}>"
    if isinstance(node, nodes.Admonition) and (title := label(kind, None)):
        yield f'<dt><span ring-source="{kind}::">{title}</span></dt>'
    for child in children:
        yield from _html(child, document, lines, level + (kind == "section"))
    yield "" if is_wrapper else f"</{tag}>"


def _line(node: Any, lines: list[str]) -> int | None:
    """docutils' numbers are often a line or two out, so one is taken only where the node's text is found."""
    opening = node.rawsource.strip().partition("\n")[0].strip()
    if not (node.line and opening and isinstance(node, nodes.TextElement)):
        return None
    near = (node.line + shift for shift in (0, -1, 1, -2))
    return next((line for line in near if 0 < line <= len(lines) and opening in lines[line - 1]), None)
