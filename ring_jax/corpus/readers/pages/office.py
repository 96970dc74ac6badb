"""What DOCX, XLSX and PPTX have in common: each is a ZIP file of XML."""

import contextlib
import io
import zipfile
from collections.abc import Iterator

from ring_jax.corpus.readers.files import File, NoDocument
from ring_jax.corpus.readers.pages.page import MAX_TREE_BYTES
from ring_jax.errors import RingError, require

_MAX_XML_BYTES = 4 * MAX_TREE_BYTES  # Office is wordy.


@contextlib.contextmanager
def opened(file: File, program: str) -> Iterator[io.BytesIO]:
    """The libraries let through whatever zipfile and the XML parser raise, so this explains it."""
    kind = file.suffix[1:].upper()
    if not (data := file.data()).startswith(b"PK"):
        raise NoDocument(
            file, f"with a name that ends in {file.suffix}, and no {kind} inside. Save it as one, with no password"
        )
    try:
        stream = io.BytesIO(data)
        size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist() if "/media/" not in part.filename)
        require(size <= _MAX_XML_BYTES, f"{file} unpacks to over the limit of {_MAX_XML_BYTES >> 20} MiB. Split it up.")
        yield stream
    except RingError:
        raise
    except Exception as error:
        raise RingError(f"Cannot read {file} as {kind} ({error}). Save it again from {program}.") from None
