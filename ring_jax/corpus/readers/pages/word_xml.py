"""Rewrites a DOCX's XML so that mammoth sees what Word shows. It skips equations and fields, and keeps hidden text."""

import collections
from typing import Any

from lxml import etree

Element = Any

NUMBER = "ring-number-"
"""A numbered paragraph gets a bookmark with this name and its number."""
_W, _M = (
    f"http://schemas.openxmlformats.org/{name}" for name in ("wordprocessingml/2006/main", "officeDocument/2006/math")
)
_NAMES = {"w": _W, "m": _M}
_HIDES = "w:rPr/w:vanish[not(@w:val='0' or @w:val='false')]"
_MATH = {"f": "{num}/{den}", "sSup": "{e}^{sup}", "sSub": "{e}_{sub}", "sSubSup": "{e}_{sub}^{sup}", "rad": "{deg}√{e}"}


def parse(data: bytes) -> Element:
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True))


def _all(element: Element, path: str, **values: str) -> list[Any]:
    return [] if element is None else element.xpath(path, namespaces=_NAMES, **values)


def _one(element: Element, path: str, **values: str) -> str:
    return next(iter(_all(element, path, **values)), "")


def as_shown(part: Element, styles: Element, numbering: Element) -> None:
    """In place."""
    hiding = set(_all(styles, f"w:style[{_HIDES}]/@w:styleId"))
    for run in _all(part, "//w:r"):
        if _all(run, _HIDES) or hiding.intersection(
            _all(run, "w:rPr/w:rStyle/@w:val|ancestor::w:p[1]/w:pPr/w:pStyle/@w:val")
        ):
            run.getparent().remove(run)
    for equation in _all(part, "//m:oMath[not(ancestor::m:oMath)]"):
        run = etree.Element(f"{{{_W}}}r")
        etree.SubElement(run, f"{{{_W}}}t").text = _linear(equation)
        equation.getparent().replace(equation, run)
    etree.strip_tags(part, f"{{{_W}}}fldSimple", f"{{{_M}}}oMathPara")
    etree.strip_elements(part, f"{{{_M}}}oMathParaPr")
    _number(part, styles, numbering)


def _linear(element: Element) -> str:
    name = etree.QName(element).localname
    if name == "t":
        return element.text or ""
    parts = [(etree.QName(child).localname, _linear(child)) for child in element if isinstance(child.tag, str)]
    grouped = collections.defaultdict(str, {key: f"({x})" if x and not x.isalnum() else x for key, x in parts})
    if name in _MATH:
        return _MATH[name].format_map(grouped)
    if name == "d":
        marks = (
            _all(element, f"m:dPr/m:{key}Chr/@m:val") or [usual]
            for key, usual in zip(("beg", "sep", "end"), "(|)", strict=True)
        )
        [opener], [between], [closer] = marks
        return opener + between.join(text for key, text in parts if key == "e") + closer
    if name == "nary":
        limits = "".join(mark + grouped[key] for mark, key in (("_", "sub"), ("^", "sup")) if grouped[key])
        return f"{_one(element, 'm:naryPr/m:chr/@m:val') or '∫'}{limits} {grouped['e']}"
    return {"m": "; ", "eqArr": "; ", "mr": ", ", "func": " "}.get(name, "").join(text for _, text in parts if text)


def _number(part: Element, styles: Element, numbering: Element) -> None:
    """Word goes on counting after a paragraph that interrupts a list."""
    counts: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for paragraph in _all(part, "//w:p[w:pPr]"):
        style = _all(styles, "w:style[@w:styleId=$id]", id=_one(paragraph, "w:pPr/w:pStyle/@w:val"))
        own = (_all(paragraph, "w:pPr/w:numPr") or _all(style[0] if style else None, "w:pPr/w:numPr") or [None])[0]
        name, level = _one(own, "w:numId/@w:val"), _one(own, "w:ilvl/@w:val") or "0"
        if not (level.isdecimal() and (used := _all(numbering, "w:num[@w:numId=$id]", id=name))):
            continue
        kind = {"id": _one(used[0], "w:abstractNumId/@w:val"), "level": level}
        start = _one(used[0], "w:lvlOverride[@w:ilvl=$level]/w:startOverride/@w:val", level=level)
        start = start or _one(
            numbering, "w:abstractNum[@w:abstractNumId=$id]/w:lvl[@w:ilvl=$level]/w:start/@w:val", **kind
        )
        number = counts[name].get(int(level), int(start) - 1 if start.isdecimal() else 0) + 1
        counts[name] = {above: n for above, n in counts[name].items() if above < int(level)} | {int(level): number}
        etree.SubElement(paragraph, f"{{{_W}}}bookmarkStart", {f"{{{_W}}}name": f"{NUMBER}{number}"})
