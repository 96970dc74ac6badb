"""Word's documents, by way of HTML."""

import io
import zipfile

import mammoth

from ring_jax.corpus.readers.files import File, NoDocument
from ring_jax.corpus.readers.pages import elements, tree
from ring_jax.corpus.readers.pages.page import MAX_TREE_BYTES, Page
from ring_jax.errors import RingError, require

_MAX_XML_BYTES = 4 * MAX_TREE_BYTES  # Word is wordy.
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
    if not (data := file.data()).startswith(b"PK"):
        raise NoDocument(file, "with a name that ends in .docx, and no DOCX inside. Save it as one, with no password")
    stream = io.BytesIO(data)
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist() if "/media/" not in part.filename)
        require(size <= _MAX_XML_BYTES, f"{file} unpacks to over the limit of {_MAX_XML_BYTES >> 20} MiB. Split it up.")
        markup = mammoth.convert_to_html(
            stream,
            style_map=_STYLES,
            include_embedded_style_map=False,
            convert_image=lambda image: [],
            external_file_access=False,
        ).value
    except RingError:
        raise
    except Exception as error:  # The library lets through whatever zipfile and the XML parser raise.
        raise RingError(f"Cannot read {file} as DOCX ({error}). Save it again from Word.") from None
    root, title = tree.parse(f"<body>{markup}"), ""
    for element in root.xpath("(//div[@class='title'])[1]"):
        title, element.tag = tree.text_of(element), "template"
    for back in root.xpath("//a[starts-with(@href, '#footnote-ref') or starts-with(@href, '#endnote-ref')]"):
        back.tag = "template"
    return Page(elements.blocks_of(root), title)
