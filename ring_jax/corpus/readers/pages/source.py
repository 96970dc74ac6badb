"""Follows a parser's output through the file that it came from, to tell which line each piece of text is on."""

import bisect
import html
import itertools

_LINES_AHEAD = 40


class Source:
    """A parser says only roughly where it is, so a line is given only for text that is really found on it."""

    def __init__(self, text: str, first_line: int = 1) -> None:
        lines = [_squeezed(html.unescape(line)) for line in text.split("\n")]
        self._text, self._starts = "".join(lines), [0, *itertools.accumulate(map(len, lines))]
        self.before = first_line - 1
        """How many of the file's lines come before this text."""
        self._at, self._is_lost = 0, False

    def go_to(self, line: int) -> None:
        """What follows starts on that line of the text, or soon after."""
        if 0 < line < len(self._starts):
            start, end = self._starts[line - 1 : line + 1]
            self._at, self._is_lost = self._at if start <= self._at <= end else start, False

    def find(self, piece: str) -> tuple[int, int]:
        """The file's first and last line of the next piece. After one is missed, they are 0 until `go_to`."""
        end = self._starts[min(self._line(self._at) + _LINES_AHEAD, len(self._starts) - 1)]
        for spelled in () if self._is_lost else (piece, html.unescape(piece)):
            wanted = _squeezed(spelled)
            if (start := self._text.find(wanted, self._at, end + len(wanted))) >= 0:
                self._at = start + len(wanted)
                return self.before + self._line(start), self.before + self._line(max(start, self._at - 1))
        self._is_lost = True
        return 0, 0

    def _line(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset)


def _squeezed(text: str) -> str:
    return "".join(text.replace("\\", "").split())
