"""Word's documents, by way of HTML."""

import io
import re
import zipfile

import mammoth
from lxml import etree

from ring_jax.console import warn
from ring_jax.corpus.readers.files import File
from ring_jax.corpus.readers.pages import elements, office, tree, word_xml
from ring_jax.corpus.readers.pages.page import Page

_SKIPPED = re.compile(r"ignored: \S*?\b(altChunk|subDoc|OLEObject|ruby|sym|contentPart)\b")
"""Of the elements that mammoth says it has ignored, those that hold content."""
_STYLES = """
p[style-name='Title'] => div.title:fresh
p[style-name^='toc'] => !
p[style-name='List Bullet'] => ul > li:fresh
p[style-name='List Number'] => ol > li:fresh
p[style-name='Code'] => pre:separator('\\n')
p[style-name='Source Code'] => pre:separator('\\n')
p[style-name='HTML Preformatted'] => pre:separator('\\n')
"""


def read(file: File) -> Page:
    with office.opened(file, "Word") as stream:
        converted = mammoth.convert_to_html(
            _as_shown(zipfile.ZipFile(stream)),
            style_map=_STYLES,
            include_embedded_style_map=False,
            convert_image=lambda image: [],
            external_file_access=False,
        )
    markup, skipped = converted.value, (_SKIPPED.search(one.message) for one in converted.messages)
    if names := sorted({found[1] for found in skipped if found}):
        warn(f"{file}: some of its content cannot be read, and is left out ({', '.join(names)}).")
    root, title = tree.parse(f"<body>{markup}"), ""
    for element in root.xpath("(//div[@class='title'])[1]"):
        title, element.tag = tree.text_of(element), "template"
    for back in root.xpath("//a[starts-with(@href, '#footnote-ref') or starts-with(@href, '#endnote-ref')]"):
        back.tag = "template"
    for mark in root.xpath("//ol/li//a[starts-with(@id, $name)]", name=word_xml.NUMBER):
        next(mark.iterancestors("li")).set("value", mark.get("id").removeprefix(word_xml.NUMBER))
    return Page(elements.blocks_of(root), title)


def _as_shown(archive: zipfile.ZipFile) -> io.BytesIO:
    parts = {name: archive.read(name) for name in archive.namelist() if "/media/" not in name}
    styles, numbering = (
        word_xml.parse(parts[x]) if x in parts else None for x in ("word/styles.xml", "word/numbering.xml")
    )
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
        for name, data in parts.items():
            if re.fullmatch(r"word/(?:document\d*|footnotes|endnotes)\.xml", name):
                word_xml.as_shown(part := word_xml.parse(data), styles, numbering)
                data = etree.tostring(part)
            copy.writestr(name, data)
    return stream
