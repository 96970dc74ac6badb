"""One writer for a run, however many hosts it has."""

import contextlib
from collections.abc import Iterator

from ring_jax.errors import require
from ring_jax.parallel import hosts
from ring_jax.run import lease
from ring_jax.run.folder import RunFolder


@contextlib.contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    """The primary host holds the lease for them all."""
    with contextlib.ExitStack() as stack:
        hosts.on_primary(lambda: stack.enter_context(lease.writing(folder.lease_file)))
        with hosts.together():
            require(
                folder.lease_file.exists(), f"{folder.root} is not shared by the hosts. Give a gs:// path as --out."
            )
        yield
