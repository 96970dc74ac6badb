"""HTML as a tree, and what its elements are for."""

import re
from typing import Any

from lxml import etree

Element = Any

_NOT_TEXT = set(
    "annotation-xml audio canvas head iframe img input link meta noscript object script select style svg "  # noqa: SIM905
    "template textarea title video".split()
)
_NOT_CONTENT = {"headerlink", "hash-link", "anchorjs-link", "viewcode-link", "mw-editsection", "sr-only", "linenos"}
_NOT_CONTENT |= {"visually-hidden", "lineno", "footnote-ref", "footnote-backref", "footnote-reference"}
_HIDDEN = re.compile(r"display:\s*none")
_PANEL = re.compile(r"tab|pane|region|collaps|accordion|answer|faq|content", re.I)  # Hidden, but a click away.
# libxml2 leaves what follows the end of the body outside the tree, and waits for the end of a <wbr>.
_MISREAD = re.compile(r"</(?:body|html)\s*>|<wbr>", re.I)
_WIDEST_SPAN = 256


def parse(text: str) -> Element:
    """Raises RecursionError where the parser would drop what is nested too deep."""
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, remove_pis=True, no_network=True)
    root = etree.fromstring(_MISREAD.sub("<wbr/>", text).encode(errors="replace") or b" ", parser)
    if any(error.type_name == "ERR_RESOURCE_LIMIT" for error in parser.error_log):
        raise RecursionError
    return etree.Element("html") if root is None else root


def classes(element: Element) -> list[str]:
    return element.get("class", "").split()


def text_of(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())


def span(cell: Element, name: str) -> int:
    value = cell.get(name, "").strip()
    return max(1, min(int(value[:4]), _WIDEST_SPAN)) if value.isdecimal() else 1


def is_left_out(element: Element) -> bool:
    tag = element.tag
    if tag in _NOT_TEXT or not _NOT_CONTENT.isdisjoint(classes(element)):
        return True
    if tag in ("ul", "ol"):  # A table of contents.
        links = (link for link in element.iter("a") if link.get("href", "").startswith("#"))
        linked = "".join("".join(map(text_of, links)).split())
        return bool(linked) and linked == "".join(text_of(element).split())
    if tag == "sup":  # A footnote's mark would join the word before it.
        return element.find(".//a") is not None
    if tag == "button":  # One that unfolds an answer holds its question, and one in a sentence is a word of it.
        return element.get("aria-expanded") is None and element.getparent().tag != "p"
    is_hidden = element.get("hidden") == "" or _HIDDEN.search(element.get("style", ""))
    if not (is_hidden or element.get("aria-hidden") == "true"):
        return False
    return not _PANEL.search(" ".join(element.get(name, "") for name in ("role", "class", "id")))


def holds_data(table: Element) -> bool:
    """Or else it only lays the page out."""
    rows = [*table.iter("tr")]
    is_grid = len(rows) > 1 and any(len(row.findall("td") + row.findall("th")) > 1 for row in rows)
    return is_grid and table.get("role") != "presentation" and not table.xpath(".//table|.//td//h1|.//td//h2|.//td//h3")


def has_header(table: Element) -> bool:
    """Many a header is not marked as one, so the first row is taken for it unless something says otherwise."""
    first, second, *_ = ([cell.tag for cell in row.iter("td", "th")] for row in table.iter("tr"))
    names_rows = first == second == ["th", "td"]
    return table.find("thead") is not None or not (names_rows or table.get("ring-header") == "no")


def described(definitions: Element) -> str | None:
    term = definitions.find("dt")
    return term.get("id") if term is not None and "sig" in classes(term) else None
