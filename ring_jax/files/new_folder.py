"""Fills a new folder, so that a failure or a kill never leaves one that looks whole."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterator

from etils import epath

from ring_jax.errors import RingError, require
from ring_jax.files.scratch import scratch_folder
from ring_jax.files.storage import copy_file, explaining_a_full_disk, is_remote, shared

_PARTIAL = ".partial"
_OF_A_MOUNT = ("lost+found", _PARTIAL)


def is_empty(path: epath.Path) -> bool:
    return not path.exists() or (path.is_dir() and all(inner.name in _OF_A_MOUNT for inner in path.iterdir()))


def require_empty(out: epath.PathLike) -> None:
    require(is_empty(shared(out)), f"{out} is not empty. Choose a new folder.")


def require_writable(out: epath.PathLike) -> None:
    """For before long work. A bucket is not checked."""
    if not is_remote(target := shared(out)):
        nearest = next(path for path in (target, *target.parents) if os.path.exists(path))
        require(
            nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
            f"Cannot write to {out}: {nearest} is not a folder that can be written in. Choose another folder.",
        )


@contextlib.contextmanager
def new_folder(out: epath.PathLike, last: str) -> Iterator[pathlib.Path]:
    """A local folder to write in, whose files then go to `out`. Nothing loads without the one that goes `last`."""
    target = shared(out)
    try:
        with explaining_a_full_disk():
            yield from (_in_a_bucket if is_remote(target) else _on_a_disk)(target, last)
    except OSError as error:
        raise RingError(f"Cannot write to {out}: {error.strerror or error}. Choose another folder.") from None


def _in_a_bucket(target: epath.Path, last: str) -> Iterator[pathlib.Path]:
    with scratch_folder() as name:
        yield (scratch := pathlib.Path(name))
        for file in sorted(filter(pathlib.Path.is_file, scratch.rglob("*")), key=lambda file: file == scratch / last):
            copy_file(epath.Path(file), target / file.relative_to(scratch))


def _on_a_disk(target: epath.Path, last: str) -> Iterator[pathlib.Path]:
    """A folder that exists may be a mount point, which cannot be replaced, and whose parent is another disk."""
    folder, exists = pathlib.Path(target), target.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)  # Left by a kill.
    partial.mkdir(parents=True)
    try:
        yield partial
        if not exists:
            partial.replace(folder)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == last) if exists else ():
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
