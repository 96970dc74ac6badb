"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from ring_jax.console import say


class Interrupted(SystemExit):
    """SIGTERM arrived, and the run was saved. Left uncaught, it ends the process cleanly."""


@contextlib.contextmanager
def saving_on_signals() -> Iterator[tuple[threading.Event, set[int]]]:
    stop, received = threading.Event(), set[int]()

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            say("\nSaving after this step. Press Ctrl-C again to stop without saving.")
        received.add(number)
        stop.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for number in (signal.SIGTERM, signal.SIGINT):
                if (previous := signal.getsignal(number)) != signal.SIG_IGN:
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
                    signal.signal(number, handle)
        yield stop, received
