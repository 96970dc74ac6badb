"""What every launcher shares: a `ring` command as words, the common flags, and how a launcher ends."""

import argparse
import contextlib
import dataclasses
import hashlib
import pathlib
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ring_jax.cli import arguments
from ring_jax.corpus.readers.datasets import Dataset
from ring_jax.errors import RingError, require
from ring_jax.files.storage import is_remote

if TYPE_CHECKING:
    from ring_jax.settings import Settings

ROOT = pathlib.Path(__file__).resolve().parents[1]
RING = (sys.executable, "-m", "ring_jax")
STOPPED = 75
"""The exit status that a command which trains is asked to give when SIGTERM has stopped it."""


@dataclasses.dataclass(frozen=True)
class Command:
    """The words after `ring`, as the user typed them."""

    words: tuple[str, ...]

    @property
    def parsed(self) -> dict[str, Any]:
        return vars(arguments.parse(self.words))

    @property
    def trains(self) -> bool:
        """Whether it saves checkpoints, and so can be stopped and resumed."""
        return "stopped_status" in self.parsed

    def plus(self, *words: str) -> Self:
        return type(self)((*self.words, *words))

    def minus(self, *flags: str) -> Self:
        """Without these flags and their values. A flag that ends in a dot stands for all that start with it."""
        starts = tuple(flag if flag.endswith(".") else f"{flag}=" for flag in flags)
        pairs = zip(("", *self.words), self.words, strict=False)
        return type(self)(tuple(w for last, w in pairs if not (w in flags or last in flags or w.startswith(starts))))

    def line(self, ring: str = "ring") -> str:
        return f"{ring} {shlex.join(self.words)}"

    def bindings(self) -> list[str] | None:
        """All that its gin files and flags bind, having checked them. None if a file is in a bucket."""
        from ring_jax.settings import Settings
        from ring_jax.settings.bindings import read_bindings  # It imports JAX, which takes seconds.

        files, params = self.parsed.get("gin_files", []), self.parsed.get("gin_params", [])
        if any(map(is_remote, files)):
            return None
        bindings = read_bindings(files, params)
        Settings.from_dict(bindings.changes)
        return bindings.text.splitlines()

    def settings(self) -> "Settings":
        """The defaults, if a gin file is in a bucket."""
        from ring_jax.settings.bindings import configure

        return configure([], self.bindings() or [])


def needs_seqio(command: Command) -> bool:
    return any(Dataset.parse(command.parsed.get(name)) for name in ("corpus", "questions", "general"))


def limited(command: Command, ring: str, seconds_left: str) -> str:
    """A line of bash that stops the command, giving it time to save, once that expression's seconds have passed."""
    # --foreground leaves it in the shell's process group, so that the whole job can be ended at once.
    return f"timeout --foreground --kill-after=120 $(({seconds_left} > 0 ? {seconds_left} : 1)) {command.line(ring)}"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--dry-run", action="store_true", help="print what would be done, and contact nothing")
    made.add_argument("--max-hours", type=_positive, default=12.0, metavar="H", help="default: 12")
    made.add_argument("--prepare", action="store_true", help="prepare the data here, even if the corpus is in a bucket")
    made.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="BINDING",
        help="such as 'SFT.epochs = [2, 4]'; repeat for a grid",
    )
    made.add_argument("words", nargs="+", metavar="-- COMMAND", help="what follows `ring`")
    return made


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def typed(words: Sequence[str]) -> Command:
    return Command(tuple(words[1:] if words[0] == "ring" else words))


def resource_name(given: str | None, command: Command) -> str:
    """By default the same for the same run, so that launching it twice is noticed."""
    written = command.parsed.get("out") or (command.parsed["run"] if command.trains else command.line())
    name = given or f"ring-{hashlib.sha256(written.encode()).hexdigest()[:8]}"
    require(
        re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name), "--name takes up to 40 small letters, digits and -."
    )
    return name


def require_digest(image: str) -> None:
    require(
        re.search(r"@sha256:[0-9a-f]{64}$", image or ""),
        "Give --image as IMAGE@sha256:DIGEST, which `docker push` prints. A tag can change between attempts.",
    )


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A terminal that has closed must not stop a teardown.
        print(message, file=sys.stderr, flush=True)


def run_launcher(main: Callable[[], int]) -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that these tear down too.
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except RingError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
