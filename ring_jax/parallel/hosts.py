"""What the processes of one job must agree on. With one process, every function here is trivial."""

import contextlib
import json
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ring_jax.errors import RingError
from ring_jax.files.storage import full_disk_error

T = TypeVar("T")


def is_primary() -> bool:
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Every host's JSON value, in host order."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(data.size))
    padded = np.pad(data, (0, (1 << int(sizes.max()).bit_length()) - data.size))  # Few shapes, so few compilations.
    rows = multihost_utils.process_allgather(padded)
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


class _Shared(RingError):
    """An error that every host has heard of."""


def _settle(result: Any = None, error: Exception | None = None) -> Any:
    """The primary host's result, unless some host has failed."""
    outcomes = exchange({"result": result, "error": error and (str(error) or repr(error))})
    if error and not isinstance(error, RingError):
        traceback.print_exception(error)
    for host, outcome in enumerate(outcomes):
        if outcome["error"]:
            raise _Shared(f"On host {host}: {outcome['error']}" if host else outcome["error"]) from None
    return outcomes[0]["result"]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Hosts leave this block at once, and if one fails in it they all do, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        if jax.process_count() > 1 and not isinstance(error, _Shared):
            _settle(error=full_disk_error(error) or error)
        raise
    _settle()


def on_primary(action: Callable[[], T]) -> T:
    """Runs `action` on one host. All hosts get its JSON result, or its error."""
    with together():
        result = action() if is_primary() else None
    return _settle(result)


def to_numpy(array: jax.Array) -> np.ndarray:
    """The whole of a small array, wherever its shards are."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
