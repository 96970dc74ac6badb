"""Makes batches before they are needed, in a thread or in Grain's worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import grain

T = TypeVar("T")
Maker = Callable[[], Iterator[T]]

ONE_AT_A_TIME = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
_KEPT_READY = 8  # Packing finishes several rows at once, so it needs a few steps' slack.


class Ahead(Generic[T]):
    """One item from each of some endless iterators in turn. With `processes` each has its own; else there is one.

    It keeps no state for checkpoints, which would then depend on the workers. Its owner resumes by making another.
    """

    def __init__(self, makers: Sequence[Maker[T]], *, processes: bool) -> None:
        assert processes or len(makers) == 1
        made: grain.IterDataset[T] = _Made(grain.MapDataset.source(makers).to_iter_dataset(ONE_AT_A_TIME))
        if processes:
            # Items go through pipes: containers have little shared memory, and a killed job would leave it taken.
            piped = grain.experimental.DatasetOptions(min_shm_size=sys.maxsize)
            options = grain.MultiprocessingOptions(len(makers), per_worker_buffer_size=_KEPT_READY // 2)
            made = grain.experimental.WithOptionsIterDataset(made, piped).mp_prefetch(options, _follow_parent)
        else:
            made = grain.experimental.ThreadPrefetchIterDataset(made, prefetch_buffer_size=_KEPT_READY)
        self._items = iter(made)
        weakref.finalize(self, self._items.close)  # At exit too, while the threads can still end.

    def __next__(self) -> T:
        return next(self._items)


class _Made(grain.IterDataset):
    """The items of its parent's first maker. Grain deals the parent out among the workers."""

    def __iter__(self) -> grain.DatasetIterator:
        return _Items(iter(self._parent))


class _Items(grain.DatasetIterator):
    _items: Iterator | None = None

    def __next__(self) -> Any:
        self._items = self._items or next(self._parent)()
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        assert not state


def _follow_parent(index: int, count: int) -> None:
    """A job that is told to stop takes one more step, so a worker ends with the job and not at the signal."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
