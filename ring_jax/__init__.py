"""RING: documents in, a model that answers with no retriever out."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ring_jax.errors import RingError

if TYPE_CHECKING:
    from ring_jax.workflows.adding import add
    from ring_jax.workflows.comparing import compare
    from ring_jax.workflows.exporting import export
    from ring_jax.workflows.forgetting import forget
    from ring_jax.workflows.loading import load
    from ring_jax.workflows.rivalling import rivals
    from ring_jax.workflows.seqio_tasks import register_seqio_tasks
    from ring_jax.workflows.settings import Settings
    from ring_jax.workflows.training import train

# Or etils would reach buckets through TensorFlow wherever that happens to be installed.
os.environ.setdefault("EPATH_USE_TF", "false")

__all__ = [
    "RingError",
    "Settings",
    "add",
    "compare",
    "export",
    "forget",
    "load",
    "register_seqio_tasks",
    "rivals",
    "train",
]

_MODULES = {
    "Settings": "settings",
    "add": "adding",
    "compare": "comparing",
    "export": "exporting",
    "forget": "forgetting",
    "load": "loading",
    "register_seqio_tasks": "seqio_tasks",
    "rivals": "rivalling",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    """Imports JAX only when it is needed."""
    if name not in _MODULES:
        raise AttributeError(f"module 'ring_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ring_jax.workflows.{_MODULES[name]}"), name)
