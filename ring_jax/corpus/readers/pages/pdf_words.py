"""A PDF page's words as they look: upright, with their accents, exponents and forms' values, and with no watermark."""

import collections
import ctypes
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium

HYPHEN = "\x02"
"""What PDFium puts for a hyphen that ends a line."""
_LINE, _WORD = re.compile(rf"[^\r\n{HYPHEN}]+{HYPHEN}?"), re.compile(r"\S+")
_FIXED_WIDTH = re.compile(rb"mono|courier|consol|cmtt|sftt|menlo|typewriter", re.I)
_ACCENTS = dict(
    zip(
        "´`¨ˆ^˜~¸˚ˇ¯˘˙˝",
        "\u0301\u0300\u0308\u0302\u0302\u0303\u0303\u0327\u030a\u030c\u0304\u0306\u0307\u030b",
        strict=True,
    )
)
_ARABIC = re.compile("[\u0600-\u06ff]")
_TAKES_AN_EXPONENT = re.compile(r"(?:^|[(×x*/=+−-])(?:10|\d|[^\W\d]|[cdkm]m|ft|in|mi|yd)$|\d[cdkm]?m$|\)$")
_SMALLEST_WATERMARK, _SAMPLED = 18, 64


class Word(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    """From the bottom of the page."""
    size: float
    is_code: bool = False


class Glyphs:
    """Of one page, which is first turned so that most of its text is upright."""

    def __init__(self, page: Any) -> None:
        self._page, self._text, self._matrix = page, page.get_textpage(), pdfium.FS_MATRIX()
        count = self._text.count_chars()
        turns = collections.Counter(round(self._angle(at) / 90) % 4 for at in range(0, count, count // _SAMPLED + 1))
        self._turn = 90 * max(turns, key=turns.__getitem__, default=0)
        if page.get_rotation() != self._turn:  # PDFium orders the lines as they would be shown.
            page.set_rotation(self._turn)
            self._text = page.get_textpage()
        codes = (pdfium.FPDFText_GetUnicode(self._text.raw, at) for at in range(self._text.count_chars()))
        self._characters = "".join(chr(min(code, 0x10FFFF)) for code in codes)

    def lines(self) -> Iterator[list[Word]]:
        """In the order in which they were drawn."""
        for line in _LINE.finditer(self._characters):
            spans = (word.span() for word in _WORD.finditer(self._characters, *line.span()))
            if words := [word for span in spans if (word := self._word(*span))]:
                yield words

    def fields(self, forms: Any) -> Iterator[Word]:
        """What has been filled in, where it is shown."""
        for number in range(pdfium.FPDFPage_GetAnnotCount(self._page.raw) if forms else 0):
            field, box = pdfium.FPDFPage_GetAnnot(self._page.raw, number), pdfium.FS_RECTF()
            is_shown = not pdfium.FPDFAnnot_GetFlags(field) & (
                pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
            )
            value = _value(forms, field) if is_shown and pdfium.FPDFAnnot_GetRect(field, box) else ""
            pdfium.FPDFPage_CloseAnnot(field)
            if value:
                xs, ys = zip(
                    _turned(box.left, box.bottom, self._turn), _turned(box.right, box.top, self._turn), strict=True
                )
                size = min(max(ys) - min(ys), 20)
                yield Word(value, min(xs), max(xs), max(ys) - 0.75 * size, size)

    def _angle(self, at: int) -> float:
        pdfium.FPDFText_GetMatrix(self._text.raw, at, self._matrix)
        return math.degrees(math.atan2(self._matrix.b, self._matrix.a))

    def _size(self, at: int) -> float:
        pdfium.FPDFText_GetMatrix(self._text.raw, at, self._matrix)
        return pdfium.FPDFText_GetFontSize(self._text.raw, at) * math.hypot(self._matrix.a, self._matrix.b) or 1

    def _origin(self, at: int, angle: float) -> tuple[float, float]:
        x, y = ctypes.c_double(), ctypes.c_double()
        pdfium.FPDFText_GetCharOrigin(self._text.raw, at, x, y)
        return _turned(x.value, y.value, angle)

    def _word(self, start: int, end: int) -> Word | None:
        angle, size = self._angle(start), self._size(start)
        if size >= _SMALLEST_WATERMARK and self._is_watermark(start, angle):
            return None
        (left, baseline), name = self._origin(start, angle), ctypes.create_string_buffer(128)
        pdfium.FPDFText_GetFontInfo(self._text.raw, start, name, len(name), None)
        letters = self._letters(start, end, angle, size)

        def is_raised(at: int) -> bool:
            return self._size(at) < 0.85 * size and self._origin(at, angle)[1] > baseline + 0.15 * size

        last = start + len(self._characters[start:end].rstrip(".,;:)")) - 1
        first = next((at for at in range(last, start - 1, -1) if not is_raised(at)), last) + 1
        base, raised, rest = (
            "".join(letters[a - start : b - start]) for a, b in ((start, first), (first, last + 1), (last + 1, end))
        )
        text = unicodedata.normalize(
            "NFC",
            (base + _superscript(base, raised) + rest).encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
        )
        return Word(
            text,
            left,
            self._origin(end - 1, angle)[0] + size / 2,
            baseline,
            size,
            bool(_FIXED_WIDTH.search(name.value)),
        )

    def _is_watermark(self, at: int, angle: float) -> bool:
        """It is large, and is aslant or see-through."""
        red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
        is_known = pdfium.FPDFText_GetFillColor(self._text.raw, at, red, green, blue, alpha)
        return 10 < angle % 90 < 80 or bool(is_known and alpha.value <= 128)

    def _letters(self, start: int, end: int, angle: float, size: float) -> list[str]:
        """TeX draws an accent and then the letter under it. PDFium reverses the letters of an Arabic ligature."""
        letters = [*self._characters[start:end]]
        for at, (one, other) in enumerate([*itertools.pairwise(letters)]):
            is_accent, is_arabic = one in _ACCENTS and other.isalpha(), _ARABIC.match(one) and other == "ل"
            if is_accent or is_arabic:
                apart = abs(self._origin(start + at, angle)[0] - self._origin(start + at + 1, angle)[0])
                if is_accent and apart < 0.25 * size:
                    letters[at : at + 2] = other.replace("ı", "i"), _ACCENTS[one]
                elif is_arabic and apart < 0.01 * size:
                    letters[at : at + 2] = other, one
        return letters


def _superscript(base: str, raised: str) -> str:
    """An exponent, the end of an ordinal, or a footnote's mark, which must not join the number before it."""
    if raised in ("", "st", "nd", "rd", "th", "®", "™", "TM", HYPHEN):
        return raised
    return f"^{raised}" if _TAKES_AN_EXPONENT.search(base) or raised[0] in "-−+" else f" [{raised}]"


def _turned(x: float, y: float, angle: float) -> tuple[float, float]:
    """Along a line that runs at this angle, and across it."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return x * cos + y * sin, y * cos - x * sin


def _value(forms: Any, field: Any) -> str:
    kind = pdfium.FPDFAnnot_GetFormFieldType(forms, field)
    if kind in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        return "[x]" if pdfium.FPDFAnnot_IsChecked(forms, field) else "[ ]"
    is_secret = pdfium.FPDFAnnot_GetFormFieldFlags(forms, field) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD
    if is_secret or kind not in (
        pdfium.FPDF_FORMFIELD_TEXTFIELD,
        pdfium.FPDF_FORMFIELD_COMBOBOX,
        pdfium.FPDF_FORMFIELD_LISTBOX,
    ):
        return ""
    buffer = (ctypes.c_ushort * (pdfium.FPDFAnnot_GetFormFieldValue(forms, field, None, 0) // 2 + 1))()
    pdfium.FPDFAnnot_GetFormFieldValue(forms, field, buffer, ctypes.sizeof(buffer))
    return " ".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").split())
