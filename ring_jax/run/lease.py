"""Keeps a second writer out of a run: a file lock in a local folder, and an expiring lease in a bucket."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from ring_jax.console import console, say
from ring_jax.errors import RingError
from ring_jax.files.storage import LiteralPath, is_remote, write_atomically

LEASE_SECONDS = 60.0
_RENEWALS = 6


def writing(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    return leased(path, LEASE_SECONDS) if is_remote(path) else _locked(path)


@contextlib.contextmanager
def _locked(path: epath.Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RingError(
            f"Another process is training {path.parent}, or changing it. Wait for it, or stop it."
        ) from None
    except OSError as error:
        raise RingError(f"Cannot write to {path.parent}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


class _Lease:
    """Each writer has a claim of its own in `folder`, and holds the lease if it then lists no other.

    A bucket lists every finished write, so of two who claim at once, at least one sees the other.
    """

    def __init__(self, folder: epath.Path, seconds: float) -> None:
        self._folder, self._seconds = LiteralPath(folder), seconds
        self._claim = folder / f"{uuid.uuid4().hex}.json"

    def acquire(self) -> None:
        for claim, text in self._others().items():
            self._outlast(claim, text)
        self._write()
        if others := self._others():
            self.release()
            raise self._taken(min(others.values()))
        # Like a lock file, this stays, and marks a folder with no manifest yet as a run's.
        write_atomically(self._folder / "used", "")

    def keep(self, until: threading.Event) -> None:
        while not until.wait(self._seconds / _RENEWALS):
            with contextlib.suppress(Exception):  # The bucket is out of reach for now, and so are the checkpoints.
                if self._claim.exists():
                    self._write()
                else:  # A successor has removed it.
                    return self._give_way()

    def _give_way(self) -> None:
        """An exception would let a checkpoint that is being written land on the successor's."""
        try:
            console.print(
                f"Error: This process went over {self._seconds:.0f} seconds without renewing its lease on "
                f"{self._folder.parent}, and another has taken the run over."
            )
        finally:
            os._exit(2)

    def release(self) -> None:
        self._claim.unlink(missing_ok=True)

    def _write(self) -> None:
        write_atomically(
            self._claim, json.dumps({"host": socket.gethostname(), "expires": time.time() + self._seconds})
        )

    def _others(self) -> dict[epath.Path, str]:
        texts = {claim: _read(claim) for claim in self._folder.glob("*.json") if claim != self._claim}
        return {claim: text for claim, text in texts.items() if text}

    def _outlast(self, claim: epath.Path, text: str) -> None:
        """Removes a claim that expires, and refuses one that is renewed. A wrong clock cannot lengthen the wait."""
        deadline = min(json.loads(text)["expires"], time.time() + self._seconds)
        if (left := deadline - time.time()) > 0:
            say(f"Waiting up to {left:.0f} seconds for the last writer's lease to expire.")
        while (now := _read(claim)) == text and time.time() < deadline:
            time.sleep(self._seconds / _RENEWALS / 4)
        if now and now != text:
            raise self._taken(now)
        claim.unlink(missing_ok=True)

    def _taken(self, text: str) -> RingError:
        host = json.loads(text)["host"]
        return RingError(
            f"Another process, on {host}, is training {self._folder.parent}, or changing it. Wait for it, or stop it."
        )


def _read(claim: epath.Path) -> str | None:
    try:
        return claim.read_text()
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def leased(folder: epath.Path, seconds: float) -> Iterator[None]:
    """Renews the lease in the background, and ends the process if another writer has taken it over."""
    lease, done = _Lease(folder, seconds), threading.Event()
    try:
        lease.acquire()
    except OSError as error:
        raise RingError(f"Cannot write to {folder.parent} ({error}). Check the bucket and your access to it.") from None
    keeper = threading.Thread(target=lease.keep, args=(done,), daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()
        lease.release()
