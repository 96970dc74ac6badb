"""Finds a run's base model again, and makes sure that it is the one that the run was trained on."""

import contextlib
import dataclasses
import hashlib
import json
from typing import Any

from etils import epath

from ring_jax.data.chat import Chat
from ring_jax.errors import RingError, require
from ring_jax.files.storage import user_cache, write_atomically
from ring_jax.model.base import Base
from ring_jax.parallel import hosts
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import changes

_SAMPLE = "Where's  the Café's 1,024th\tdoor?\n北京 🙂"


def described(base: Base) -> dict[str, Any]:
    found = {"name": base.name, "revision": base.revision, "checksum": base.checksum, "traits": _traits(base)}
    return found | ({"unmended": True} if base.unmended else {})


def as_trained(base: Base, stored: dict[str, Any]) -> Base:
    return dataclasses.replace(base, unmended=stored.get("unmended", False))


def _traits(base: Base) -> dict[str, Any]:
    """What the small files mean, and not their bytes, which change whenever another library saves them."""
    chat = Chat(base)
    return {
        "config": json.loads(json.dumps(dataclasses.asdict(base.architecture))),
        "tokenizer": _digest([chat.spellings(base.architecture.vocab), chat.encode(_SAMPLE)]),
        "chat template": _digest([chat.decode(chat.prompt("?")), chat.opening, len(chat.prompt("?"))]),
        "end of turn": chat.stop_ids[0],
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def stored_base(folder: RunFolder, moved_to: epath.PathLike | None = None) -> Base:
    """At the revision that it was trained on. Where it has moved to is remembered for this user, and not in the run."""
    stored = folder.manifest.base
    note = epath.Path(user_cache("moved", _digest([stored["name"], stored["checksum"]])))
    if moved_to:
        base = _checked(folder, stored, str(moved_to))
        with contextlib.suppress(OSError):
            if base.name != stored["name"]:
                note.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(note, base.name)
        return base
    try:
        return _checked(folder, stored, stored["name"])
    except RingError:
        with contextlib.suppress(OSError, RingError):
            return _checked(folder, stored, note.read_text())
        raise


def _checked(folder: RunFolder, stored: dict[str, Any], name: str) -> Base:
    require(
        not name.startswith("/") or epath.Path(name).exists(),
        f"The run's base model is no longer at {name}. Say where it is with --base.",
    )
    base = as_trained(Base.find(name, stored["revision"] if name == stored["name"] else None), stored)
    if base.revision is not None and base.revision == stored["revision"]:  # Spares hashing gigabytes.
        return base
    require(
        hosts.on_primary(lambda: base.checksum) == stored["checksum"],
        f"{folder.root} was trained on other weights than those now at {name}. Give the original base model as --base.",
    )
    if traits := stored.get("traits"):  # A run may name fewer than are known.
        differing = [what for what, old, _ in changes(traits, _traits(base)) if old is not None]
        require(
            not differing,
            f"{name} has the run's base weights, but differs in its {', '.join(differing)}. "
            "Give the original base model as --base.",
        )
    return base
