"""`python die_at.py PATTERN train ...` runs `ring`, and gets SIGKILL just before a matching change to the disk."""

import os
import re
import signal
import sys

from ring_jax.cli.main import main

pattern = re.compile(sys.argv[1])


def watch(event, arguments):
    changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (
        event == "open" and arguments[2] & os.O_CREAT
    )
    if changes and pattern.search(f"{event} {arguments[0]}"):
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(watch)
sys.exit(main(sys.argv[2:]))
