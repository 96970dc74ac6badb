"""`run.json`: what a run was made from, fixed at its first launch."""

import dataclasses
import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from etils import epath

from ring_jax.corpus.store.catalogs import MAIN
from ring_jax.errors import RingError, require
from ring_jax.files.storage import write_atomically
from ring_jax.run import migrate
from ring_jax.run.sums import is_inside

FORMAT_VERSION = 4
STAGES = ("cpt", "sft", "rl")
KEY = re.compile(rf"{MAIN}|r?[0-9]+")


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def stages_named(stages: Sequence[str] | str | None) -> tuple[str, ...]:
    """What --stages asks for, in order."""
    if stages is None:
        return STAGES
    names = {name.strip().lower() for name in (stages.split(",") if isinstance(stages, str) else stages)} - {""}
    require(names and names <= set(STAGES), f"--stages takes some of {','.join(STAGES)}, not {stages!r}.")
    return tuple(name for name in STAGES if name in names)


@dataclasses.dataclass(frozen=True)
class Manifest:
    base: dict[str, Any]
    """`name`, `revision`, the `checksum` of its weights, and its other `traits`. The weights are not copied."""
    inputs: dict[str, Any]
    """Checksums of the user's files, and the stage that the run branched from."""
    asked: dict[str, Any]
    """The settings as the user gave them."""
    settings: dict[str, Any]
    """The same, with everything that depends on the corpus and the first hardware filled in."""
    corpora: dict[str, dict[str, Any]]
    """For each corpus, the oldest first: the `checksum` and `counts` of its prepared data, the `shape` of its units,
    the day on which it was `added`, and the keys of the folders that hold its `experts` and its `catalog`.

    Once it has been revised, also: the `place` of its experts among the run's; how many removed units they still hold
    (`withheld`), and which experts those are (`holders`); the day it was last `revised`; and the fingerprints of the
    documents that were `forgotten`."""
    data: str | None
    """Where the prepared data is, if not in the run."""
    stages: list[str]
    """The stages that have been asked for."""
    format_version: int = FORMAT_VERSION
    additions: int = 0
    """How many times `ring add` has begun, which is the key of its latest folder."""
    pending: dict[str, Any] | None = None
    """The addition that has not finished."""
    revisions: int = 0
    """How many times documents have been updated or forgotten. After an r, it is the key of the latest folders."""
    sums: dict[str, str] = dataclasses.field(default_factory=dict)
    """The SHA-256 of each file that answering reads, but for checkpoints."""
    checkpoints: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """For each finished stage: its checkpoint's `step`, the `sum` of its arrays, and the sizes of its `files`."""

    @property
    def all_stages(self) -> tuple[str, ...]:
        """A branch names only the stages that it ran itself."""
        return STAGES[: STAGES.index(self.stages[-1]) + 1]

    @classmethod
    def read(cls, path: epath.Path) -> Self:
        try:
            fields = json.loads(path.read_text())
            require(
                fields["format_version"] <= FORMAT_VERSION,
                f"{path.parent} was written by a later ring-jax (format {fields['format_version']}). Upgrade ring-jax.",
            )
            migrate.upgrade(fields)
            for named in fields.get("checkpoints", {}).values():
                if type(named["step"]) is not int or not all(map(is_inside, named["files"])):
                    raise ValueError("a checkpoint is outside the run")
            for corpus in fields["corpora"].values():
                for key in (corpus["experts"], corpus["catalog"], corpus.get("update") or MAIN):
                    if not KEY.fullmatch(key):  # They become paths, which are deleted in time.
                        raise ValueError(f"{key!r} is no folder's key")
            return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RingError(f"{path} is damaged or is not a RING run's ({error}). Restore it from a copy.") from None

    def write(self, path: epath.Path) -> None:
        fields = dataclasses.asdict(self) | {"format_version": FORMAT_VERSION}
        write_atomically(path, json.dumps(fields, indent=2) + "\n")


def changes(stored: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key in sorted({*stored, *given}):
        old, new = stored.get(key), given.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from changes(old, new, f"{prefix}{key}.")
        elif old != new:
            yield prefix + key, old, new


def differences(stored: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> list[str]:
    return [
        f"{name}: the run has {old!r}, and this command has {new!r}"
        for name, old, new in changes(stored, given, prefix)
    ]
