"""Progress and notes for people. They go to standard error, so that standard output holds results alone."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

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
_activity, _last_word = "starting", time.monotonic()


def say(message: str) -> None:
    global _last_word
    _last_word = time.monotonic()
    _notes.print(message)


def doing(activity: str) -> None:
    """Completes "Still ...", should there be nothing else to say for a while."""
    global _activity
    _activity = activity


@contextlib.contextmanager
def never_silent() -> Iterator[None]:
    """Compiling, loading and long steps cannot report on themselves, so a thread does."""
    global _last_word
    began = _last_word = time.monotonic()
    done = threading.Event()

    def keep_company() -> None:
        while not done.wait(0.5):
            if time.monotonic() - _last_word > _LONGEST_SILENCE:
                minutes, seconds = divmod(round(time.monotonic() - began), 60)
                say(f"Still {_activity} ({minutes}:{seconds:02d} so far).")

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
