"""Paths that may be in a bucket."""

import contextlib
import errno
import glob
import os
import shutil
from collections.abc import Iterator
from typing import Self

from etils import epath
from etils.epath import gpath

from ring_jax.errors import RingError, require

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_NO_ROOM += ["No usable temporary directory"]  # tempfile's, once it has failed to write in each.
# fsspec expands patterns in what it deletes or moves, and Orbax cuts a bucket's path short at ? or #.
_UNSAFE_IN_A_BUCKET = "[*?#"


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


class LiteralPath(gpath.PosixGPath):
    """A path whose `glob` stays inside it. epath's own reads the folder's name as part of the pattern.

    The paths made from one are literal too, which is how this reaches the globs inside Orbax.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), epath.Path(glob.escape(os.fspath(self))).glob(pattern))


def absolute(path: epath.PathLike) -> epath.Path:
    literal = LiteralPath(epath.Path(path))  # epath.Path refuses a scheme that it does not know.
    return literal if is_remote(path) else literal.expanduser().resolve()


def require_safe_name(folder: epath.PathLike) -> None:
    require(
        not is_remote(folder) or set(os.fspath(folder)).isdisjoint(_UNSAFE_IN_A_BUCKET),
        f"{folder} cannot be used in a bucket. Use a name without any of {' '.join(_UNSAFE_IN_A_BUCKET)}",
    )


def shared(path: epath.PathLike) -> epath.Path:
    """The absolute path of a folder that other processes may write to."""
    if not is_remote(path):
        return absolute(path)
    require_safe_name(path)
    # By default a bucket's listings are remembered for ever, and another host's files would stay unseen.
    listings = epath.backend.fsspec_backend.fs(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return absolute(path)


def user_cache(*parts: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ring-jax", *parts)


def files_in(folder: epath.Path) -> Iterator[epath.Path]:
    """At any depth. In a bucket, epath's `walk` leaves out the scheme, and so gives local paths."""
    top = os.fspath(folder).split("://")[-1]
    for root, _, names in folder.walk():
        inner = folder / os.path.relpath(os.fspath(root).split("://")[-1], top)
        yield from (inner / name for name in names if name)  # An object with no name marks a folder.


def move_folder(source: epath.Path, target: epath.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source):
        epath.backend.fsspec_backend.fs(source).mv(os.fspath(source), os.fspath(target), recursive=True)
    else:
        source.rename(target)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Streams the bytes, which works between any two file systems."""
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 24)


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def full_disk_error(error: BaseException | None) -> RingError | None:
    """Python, TensorStore, ArrayRecord and safetensors each raise their own error, with the system's words in it."""
    while error:
        # Our own messages may quote a user's text.
        if not isinstance(error, RingError) and (cause := next((one for one in _NO_ROOM if one in str(error)), None)):
            return RingError(
                f"The disk is full ({cause}). What had been saved is whole. Make room, and repeat the command."
            )
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if explained := full_disk_error(error):
            raise explained from error
        raise
