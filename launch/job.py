"""What every launcher shares: a `ring` command, checked here so that it cannot fail on a machine that costs money."""

import argparse
import dataclasses
import hashlib
import pathlib
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from ring_jax.cli import arguments
from ring_jax.corpus.datasets import Dataset
from ring_jax.errors import RingError, require
from ring_jax.storage import is_remote

ROOT = pathlib.Path(__file__).resolve().parents[1]
RING = (sys.executable, "-m", "ring_jax")
STOPPED = 75
"""The exit status that `ring train` is asked to give when SIGTERM has stopped it."""


@dataclasses.dataclass(frozen=True)
class Command:
    """The words after `ring`, as the user typed them."""

    words: tuple[str, ...]

    @property
    def parsed(self) -> dict[str, Any]:
        return vars(arguments.parse(self.words))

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
        from ring_jax.workflows.gin_config import read_bindings  # It imports JAX, which takes seconds.
        from ring_jax.workflows.settings import Settings

        files, params = self.parsed.get("gin_files", []), self.parsed.get("gin_params", [])
        if any(map(is_remote, files)):
            return None
        bindings = read_bindings(files, params)
        Settings.from_dict(bindings.changes)
        return bindings.text.splitlines()


def for_another_machine(command: Command, prepare: bool) -> tuple[Command | None, Command]:
    """The command that prepares its data here, if any, and the command as it must be run there."""
    parsed = command.parsed
    for name in ("out", "run"):
        require(
            not parsed.get(name) or is_remote(parsed[name]),
            f"{parsed.get(name)} would be on the TPU's own disk, and lost with it. Give a gs:// path.",
        )
    require(parsed["command"] != "ask" or parsed["question"] or parsed["file"], "Give `ask` a question or --file.")
    bindings, files = command.bindings(), parsed.get("gin_files", [])
    if own := [file for file in files if not is_remote(file) and not _is_shipped(file)]:
        require(bindings is not None, f"{own[0]} is on this machine. Put it in the bucket with the other gin files.")
        command = command.minus("--gin_file", "--gin_param", "--gin.").plus(
            *(f"--gin_param={b}" for b in bindings or ())
        )
    preparation = None
    if parsed["command"] == "train":
        require(parsed["base"] or parsed["start_from"], "Give the pretrained model as --base.")
        require(parsed["corpus"] or parsed["data"] or parsed["start_from"], "Give the documents as --corpus or --data.")
        command = command.plus(f"--stopped-status={STOPPED}")
        if parsed["corpus"] and (prepare or _is_here(parsed["corpus"]) or _is_here(parsed["questions"])):
            data = f"{parsed['out'].rstrip('/')}-data"
            flags = ("--out", "--general", "--data", "--stages", "--from", "--stopped-status")
            preparation = Command(("prepare", *command.minus(*flags).words[1:], f"--out={data}"))
            command = command.minus("--corpus", "--questions", "--data").plus(f"--data={data}")
    for name in ("corpus", "questions", "general", "data", "file", "start_from"):
        path = command.parsed.get(name)
        require(not _is_here(path), f"{path} is on this machine. Copy it to a bucket, and give its gs:// path.")
    base = parsed.get("base") or ""
    require(
        not (base.startswith(("/", ".", "~")) or (base and pathlib.Path(base).exists())),
        f"{base} is on this machine. Give a Hugging Face name, or copy the folder to a bucket.",
    )
    return preparation, command


def _is_here(path: str | None) -> bool:
    return bool(path) and not is_remote(str(path)) and not Dataset.parse(path)


def _is_shipped(file: str) -> bool:
    path = pathlib.Path(file)
    return not path.exists() and (ROOT / "gin" / path).is_file()


def needs_seqio(command: Command) -> bool:
    return any(Dataset.parse(command.parsed.get(name)) for name in ("corpus", "questions", "general"))


def limited(command: Command, ring: str, seconds_left: str) -> str:
    """A line of bash that stops the command, giving it time to save, once that expression's seconds have passed."""
    return f"timeout --kill-after=120 $(({seconds_left} > 0 ? {seconds_left} : 1)) {command.line(ring)}"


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
    name = given or f"ring-{hashlib.sha256((command.parsed.get('out') or command.line()).encode()).hexdigest()[:8]}"
    require(
        re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name), "--name takes up to 40 small letters, digits and -."
    )
    return name


def require_digest(image: str) -> None:
    require(
        re.search(r"@sha256:[0-9a-f]{64}$", image or ""),
        "Give --image as IMAGE@sha256:DIGEST, which `docker push` prints. A tag can change between attempts.",
    )


def prepare_here(preparation: Command | None) -> None:
    if preparation and (status := subprocess.run([*RING, *preparation.words], check=False).returncode):
        sys.exit(status)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_launcher(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except RingError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
