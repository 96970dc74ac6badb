"""Paths that may be in a bucket."""

import contextlib
import errno
import os
from collections.abc import Iterator

from etils import epath

from ring_jax.errors import RingError

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def shared(path: epath.PathLike) -> epath.Path:
    """The absolute path of a folder that other processes may write to."""
    if not is_remote(path):
        return epath.Path(path).expanduser().resolve()
    # By default a bucket's listings are remembered for ever, and another host's files would stay unseen.
    listings = epath.backend.fsspec_backend.fs(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return epath.Path(path)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source):
        epath.backend.fsspec_backend.fs(source).mv(os.fspath(source), os.fspath(target), recursive=True)
    else:
        source.rename(target)


def write_atomically(path: epath.Path, text: str) -> None:
    if is_remote(path):  # An object appears whole or not at all.
        path.write_text(text)
        return
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


@contextlib.contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Python, TensorStore, ArrayRecord and safetensors each raise their own error, with the system's words in it."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link and not isinstance(error, RingError):
            if cause := next((words for words in _NO_ROOM if words in str(link)), None):
                raise RingError(
                    f"The disk is full ({cause}). What had been saved is whole. Make room, and repeat the command."
                ) from error
            link = link.__cause__ or link.__context__
        raise
