"""Progress and notes for people. They go to standard error, so that standard output holds results alone."""

from rich import progress
from rich.console import Console

# Markup is off because messages quote users' text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_notes = console


def say(message: str) -> None:
    _notes.print(message)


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
