"""Keeps a second writer out of a run."""

import contextlib
from collections.abc import Iterator

import filelock
from etils import epath

from ring_jax.errors import RingError


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RingError(f"Another process is training {path.parent}. Stop it, or choose another --out.") from None
    except OSError as error:
        raise RingError(f"Cannot write to {path.parent}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
