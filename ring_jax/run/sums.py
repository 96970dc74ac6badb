"""Checksums of a run's small files, by their paths from its root."""

import hashlib
from collections.abc import Iterable, Mapping

from etils import epath

from ring_jax.errors import require


def is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/") and "://" not in name


def of(file: epath.Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except FileNotFoundError:
        return None


def completed(root: epath.Path, sums: Mapping[str, str], files: Iterable[epath.Path]) -> dict[str, str]:
    new = {name: file for file in files if (name := str(file.relative_to(root))) not in sums}
    return {**sums, **{name: found for name, file in new.items() if (found := of(file))}}


def verify(root: epath.Path, sums: Mapping[str, str]) -> None:
    for name, expected in sums.items():
        require(
            is_inside(name) and of(root / name) == expected,
            f"{root}/{name} is missing or damaged. Restore it from a copy.",
        )
