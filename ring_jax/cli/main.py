"""The `ring` command."""

import io
import os
import sys
from collections.abc import Sequence

from ring_jax.cli import allocator, arguments
from ring_jax.console import console
from ring_jax.errors import HostLost, RingError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        parsed = vars(arguments.parse(sys.argv[1:] if argv is None else argv))
        allocator.keep_freed_memory()
        from ring_jax.cli import commands, full_disk  # JAX takes seconds to import, so it waits for valid arguments.

        full_disk.hush()
        commands.run(**parsed)
    except RingError as error:
        console.print(f"Error: {error}")
        if isinstance(error, HostLost):  # A normal exit would wait for that host.
            os._exit(2)
        return 2
    except KeyboardInterrupt:
        console.print("\nInterrupted.")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
