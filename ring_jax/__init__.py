"""RING: documents in, a model that answers with no retriever out."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ring_jax.errors import RingError

if TYPE_CHECKING:
    from ring_jax.commands.add import add
    from ring_jax.commands.compare import compare
    from ring_jax.commands.export import export
    from ring_jax.commands.forget import forget
    from ring_jax.commands.prime import prime
    from ring_jax.commands.seqio_tasks import register_seqio_tasks
    from ring_jax.commands.serve import serve
    from ring_jax.commands.share import share
    from ring_jax.commands.train import train
    from ring_jax.commands.update import update
    from ring_jax.commands.upgrade import upgrade
    from ring_jax.comparison.setup import rivals
    from ring_jax.loading import load
    from ring_jax.settings import Settings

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
    "prime",
    "register_seqio_tasks",
    "rivals",
    "serve",
    "share",
    "train",
    "update",
    "upgrade",
]

_COMMANDS = ("add", "compare", "export", "forget", "prime", "serve", "share", "train", "update", "upgrade")
_MODULES = {name: f"commands.{name}" for name in _COMMANDS} | {
    "Settings": "settings",
    "load": "loading",
    "register_seqio_tasks": "commands.seqio_tasks",
    "rivals": "comparison.setup",
}


def __getattr__(name: str) -> Any:
    """Imports JAX only when it is needed."""
    if name not in _MODULES:
        raise AttributeError(f"module 'ring_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ring_jax.{_MODULES[name]}"), name)
