"""Temporary folders for a corpus's text, which must not outlast the process however it ends."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator

# It waits for its input to close, which the system does even after SIGKILL.
_JANITOR = ("sh", "-c", 'trap "" TERM HUP INT; read -r _; rm -rf -- "$1"', "sh")


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory(prefix="ring-") as folder,
        subprocess.Popen([*_JANITOR, folder], stdin=subprocess.PIPE, start_new_session=True),
    ):
        yield folder
