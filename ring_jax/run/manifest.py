"""`run.json`: what a run was made from, fixed at its first launch."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from etils import epath

from ring_jax.errors import RingError, require
from ring_jax.storage import write_atomically

FORMAT_VERSION = 1
STAGES = ("cpt", "sft", "rl")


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
    """`name`, `revision` and `checksum`. The weights themselves are not copied."""
    inputs: dict[str, Any]
    """Checksums of the user's files, and the stage that the run branched from."""
    asked: dict[str, Any]
    """The settings as the user gave them."""
    settings: dict[str, Any]
    """The same, with everything that depends on the corpus and the first hardware filled in."""
    corpora: dict[str, dict[str, Any]]
    """For each corpus: the `checksum` and `counts` of its prepared data, and the `shape` of its units."""
    data: str | None
    """Where the prepared data is, if not in the run."""
    stages: list[str]
    """The stages that have been asked for."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: epath.Path) -> Self:
        try:
            fields = json.loads(path.read_text())
            require(
                fields["format_version"] <= FORMAT_VERSION,
                f"{path.parent} was written by a later ring-jax (format {fields['format_version']}). Upgrade ring-jax.",
            )
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise RingError(f"{path} is damaged or is not a RING run's ({error}). Restore it from a copy.") from None

    def write(self, path: epath.Path) -> None:
        write_atomically(path, json.dumps(dataclasses.asdict(self), indent=2) + "\n")


def differences(stored: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in sorted({*stored, *given}):
        old, new = stored.get(key), given.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield f"{prefix}{key}: the run has {old!r}, and this command has {new!r}"
