"""Paths that may be in a bucket."""

import os

from etils import epath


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


def write_atomically(path: epath.Path, text: str) -> None:
    if is_remote(path):  # An object appears whole or not at all.
        path.write_text(text)
        return
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)
