"""What the processes of one job must agree on. With one process, every function here is trivial."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ring_jax.errors import RingError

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


def on_primary(action: Callable[[], T]) -> T:
    """Runs `action` on one host. All hosts get its JSON result, or its `RingError`."""
    outcome: dict[str, Any] = {}
    if is_primary():
        try:
            outcome = {"result": action()}
        except RingError as error:
            outcome = {"error": str(error)}
    outcome = exchange(outcome)[0]
    if "error" in outcome:
        raise RingError(outcome["error"])
    return outcome["result"]


def to_numpy(array: jax.Array) -> np.ndarray:
    """The whole of a small array, wherever its shards are."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
