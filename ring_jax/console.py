"""Progress and notes for people. They go to standard error, so that standard output holds results alone."""

import contextlib
import dataclasses
import datetime
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from rich import progress
from rich.console import Console
from rich.text import Text

T = TypeVar("T")

# Control characters but for tabs and line breaks, marks that reorder a line, and bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With whatever a terminal would obey spelled out, as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:  # type: ignore[override]
        return super().render_str(printable(text), **options)


# Markup is off because messages quote users' text.
console: Console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_notes = console
_LONGEST_SILENCE = 8.0
_LONG_ENOUGH_TO_MENTION = 2.0
_last_word = time.monotonic()


@dataclasses.dataclass(eq=False)
class Work:
    """A step that is under way."""

    label: str
    total: float | None = None
    unit: str = ""
    done: float = 0
    began: float = dataclasses.field(default_factory=time.monotonic)

    def __str__(self) -> str:
        if not self.total:
            return self.label
        count = f"{self.label}: {self.done:,.0f} of {self.total:,.0f} {self.unit}".rstrip()
        pace = (time.monotonic() - self.began) / self.done if self.done else None
        return f"{count}, {clock(pace * max(self.total - self.done, 0))} left" if pace else count


_under_way: list[Work] = []


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def say(message: str) -> None:
    global _last_word
    _last_word = time.monotonic()
    _notes.print(message)


@contextlib.contextmanager
def doing(label: str, total: float | None = None, unit: str = "") -> Iterator[Work]:
    """`label` completes "Still ...", should there be nothing else to say. It ends with the block."""
    _under_way.append(work := Work(label, total, unit))
    try:
        yield work
    finally:
        _under_way.remove(work)


def counted(items: Iterable[T], label: str, unit: str, total: int | None = None) -> Iterator[T]:
    """The same for a loop. `total` is needed only where the items have no length."""
    with doing(label, len(items) if isinstance(items, Sized) else total, unit) as work:
        for item in items:
            yield item
            work.done += 1


def _status() -> str:
    """Of the innermost step that has lasted a while, and of one that has a count before any that has none."""
    lasting = [work for work in _under_way if time.monotonic() - work.began >= _LONG_ENOUGH_TO_MENTION]
    return str(([work for work in lasting if work.total] or lasting or _under_way or [Work("working")])[-1])


@contextlib.contextmanager
def never_silent() -> Iterator[None]:
    """Compiling, loading and long steps cannot report on themselves, so a thread does."""
    global _last_word
    _last_word = time.monotonic()
    done = threading.Event()

    def keep_company() -> None:
        while not done.wait(0.5):
            if time.monotonic() - _last_word > _LONGEST_SILENCE:
                say(f"Still {_status()}.")

    thread = threading.Thread(target=keep_company, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def shown() -> None:
    """Something else, such as a progress bar, has just told the user that work goes on."""
    global _last_word
    _last_word = time.monotonic()


def warn(message: str) -> None:
    _notes.print(f"Warning: {message}", style="bold yellow")


def silence() -> None:
    """For every host but the first. Errors are still shown."""
    global _notes
    _notes = Console(quiet=True)


def progress_bar() -> progress.Progress:
    """A bar with the time left. It draws nothing where standard error is not a terminal or a notebook."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    )
