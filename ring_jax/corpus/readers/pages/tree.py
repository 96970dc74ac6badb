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
_HIDDEN = re.compile(
    r"display:\s*none|visibility:\s*(?:hidden|collapse)|(?:opacity|font-size):\s*0(?:px|pt|r?em)?\s*(?:[;!]|$)", re.I
)
_PANEL = re.compile(r"tab|pane|region|collaps|accordion|answer|faq|content", re.I)  # Hidden, but a click away.
_UNFOLDS = re.compile("accordion|collapsible|faq|question", re.I)
_OPENERS = "//*[@aria-controls=$id or @data-target=concat('#', $id) or @data-bs-target=concat('#', $id)]"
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
        is_question = text_of(element).endswith(("?", "？")) or _UNFOLDS.search(element.get("class", ""))
        return element.get("aria-expanded") is None and element.getparent().tag != "p" and not is_question
    is_hidden = element.get("hidden") not in (None, "until-found") or _HIDDEN.search(element.get("style", ""))
    if not (is_hidden or element.get("aria-hidden") == "true"):
        return False
    if len(element) == 1 and element[0].tag == "math":  # It is hidden in favour of a picture of it.
        return False
    is_opened = element.get("id") and element.xpath(_OPENERS, id=element.get("id"))
    return not (is_opened or _PANEL.search(" ".join(element.get(name, "") for name in ("role", "class", "id"))))


def stands_for(element: Element, *, in_cell: bool) -> str:
    """The words for something that is not text: a ticked box, a filled field, or an icon that is a cell's value."""
    if element.tag == "input":
        if (kind := element.get("type", "text").lower()) in ("checkbox", "radio"):
            # One with no text beside it only works a menu or a tab.
            is_labelled = (element.tail or "").strip() or in_cell or element.getparent().tag in ("p", "li", "label")
            return ("[ ]" if element.get("checked") is None else "[x]") if is_labelled else ""
        return element.get("value", "") if kind in ("text", "number", "date") else ""
    if in_cell and element.tag in ("img", "svg", "i", "span") and (element.tag == "svg" or not text_of(element)):
        names = (element.get(name) for name in ("alt", "aria-label", "title"))
        return next(filter(None, names), None) or element.findtext("title") or ""
    return ""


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
