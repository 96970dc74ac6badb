"""RING: documents in, a model that answers with no retriever out."""

import importlib
from typing import TYPE_CHECKING, Any

from ring_jax.errors import RingError

if TYPE_CHECKING:
    from ring_jax.workflows.loading import load
    from ring_jax.workflows.settings import Settings
    from ring_jax.workflows.training import train

__all__ = ["RingError", "Settings", "load", "train"]

_MODULES = {"Settings": "settings", "load": "loading", "train": "training"}


def __getattr__(name: str) -> Any:
    """Imports JAX only when it is needed."""
    if name not in _MODULES:
        raise AttributeError(f"module 'ring_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ring_jax.workflows.{_MODULES[name]}"), name)
