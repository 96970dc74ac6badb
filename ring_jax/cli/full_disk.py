"""Keeps libraries from reporting a full disk at length, since the command does so once."""

import logging
import re
import sys
import warnings
from typing import Any

import jax
from absl import logging as absl_logging

from ring_jax.files.storage import LiteralPath, full_disk_error

_UNCACHED = r"Error writing persistent compilation cache entry for '([\w.-]+)'"
_show_warning = warnings.showwarning


def hush() -> None:
    """It is never undone, since Orbax's threads may still be failing when the command has ended."""
    for logger in (absl_logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(_is_news)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unraisable
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", module="orbax")  # Of a save that failed.
    warnings.filterwarnings("always", _UNCACHED)
    warnings.showwarning = _warning


def _is_news(record: logging.LogRecord) -> bool:
    """Each of a save's threads logs its traceback, and the same error is then raised to us."""
    return not (record.exc_info and full_disk_error(record.exc_info[1]))


def _unraisable(event: Any) -> None:
    """TensorStore's other writes report to an event loop that the first failure has closed."""
    if str(event.exc_value) != "Event loop is closed" and not full_disk_error(event.exc_value):
        sys.__unraisablehook__(event)


def _warning(message: Any, *args: Any, **kwargs: Any) -> None:
    if not (isinstance(message, Warning) and full_disk_error(message)):
        _show_warning(message, *args, **kwargs)
    elif program := re.match(_UNCACHED, str(message)):
        # JAX leaves the entry cut short. It would never replace it, and would warn of it in every later command.
        for entry in LiteralPath(jax.config.values["jax_compilation_cache_dir"]).glob(f"{program[1]}-*"):
            entry.unlink(missing_ok=True)
