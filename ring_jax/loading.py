"""Opens a run, to ask it questions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ring_jax.config.bindings import read_bindings
from ring_jax.config.hardware import Hardware
from ring_jax.config.settings import Settings
from ring_jax.console import warn
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.errors import require
from ring_jax.model.base import Base
from ring_jax.model.decoder import Decoder
from ring_jax.model.merging import on_same_base, start_the_rest
from ring_jax.model.weights import load_decoder
from ring_jax.placement.startup import start
from ring_jax.platform import cluster, hosts
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.checkpoints import restore_newest
from ring_jax.run.corpora import Store
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import STAGES
from ring_jax.search.memory import Memory

BASE_STAGE = "base"


def load(
    run: epath.PathLike,
    *,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Opens a run at its newest checkpoint, read-only.

    Args:
        stage: "cpt", "sft" or "rl" for the model after that stage, or "base" for the model before training.
        base: where the base model is now, if it has moved.
        gin_files: with `gin_params`, may set `Search`, `Hardware` and `judge/Endpoint`.
    """
    return opened(run, stage, base, read_bindings(gin_files, gin_params).changes)


def opened(run: epath.PathLike, stage: str | None, base: epath.PathLike | None, changes: dict[str, Any]) -> Ring:
    cluster.join(Settings.from_dict(changes).hardware.host_timeout)
    folder = RunFolder.at(run)
    manifest = folder.manifest
    # The hardware that trained the run says nothing about this one.
    settings = dataclasses.replace(Settings.from_stored(manifest.settings), hardware=Hardware(), judge=None)
    settings = settings.updated({name: changes[name] for name in ("search", "hardware", "judge") if name in changes})

    stores, stage = corpora.stores(folder, manifest), stage.lower() if stage else None
    for store in stores:
        _require_saved(store.folder, stage)
    if manifest.pending:
        warn(f"{manifest.pending['name']} is still being added, and is left out.")

    with hosts.together():
        found = stored_base(folder, base)
    placement, chat = start(settings, found.architecture), Chat(found)
    model = load_decoder(found, settings.experts, placement.execution, untrained=stage == BASE_STAGE)
    if stage == BASE_STAGE:
        shape = corpora.shape_of(manifest, manifest.corpora)
        untrained = Memory(model, chat, corpora.catalogs(folder, manifest), shape, placement.decode_batch)
        return Ring(folder, BASE_STAGE, settings, (untrained,), ("untrained",) * settings.experts.count)
    stages, memories = zip(*memories_of(folder, stores, model, chat, placement.decode_batch, stage), strict=True)
    names = [[", ".join(store.names)] * one.model.experts.count for store, one in zip(stores, memories, strict=True)]
    return Ring(folder, stages[0], settings, memories, tuple(name for some in names for name in some))


def _require_saved(folder: RunFolder, stage: str | None) -> None:
    saved = [name for name in STAGES if folder.written(name)]
    require(stage or saved, f"{folder.root} has no checkpoint yet. Run the same `ring train` command to go on with it.")
    require(
        stage in (None, BASE_STAGE, *saved),
        f"{folder.root} has no stage {stage!r}. It has: {', '.join([BASE_STAGE, *saved])}.",
    )


def memories_of(
    folder: RunFolder, stores: Sequence[Store], model: Decoder, chat: Chat, batch: int, stage: str | None = None
) -> Iterator[tuple[str, Memory]]:
    """Each store's experts over `model`'s frozen weights, with the stage that they are from."""
    manifest = folder.manifest
    catalogs = corpora.catalogs(folder, manifest)
    for store in stores:
        settings = Settings.from_stored(store.folder.manifest.settings)
        own = on_same_base(model, settings.experts)
        directory = Directory.load(store.folder.directory_file) if settings.addressing.enabled else None
        own.index = directory.index(own.arch, own.execution.mesh) if directory else None
        name, progress = restore_newest(store.folder, [stage] if stage else STAGES, own)
        start_the_rest(own)
        index, reader = own.detach_heads()
        if not progress["finished"]:
            warn(f"{name.upper()} has not finished. This is its checkpoint at step {progress['step']}.")
        shape = corpora.shape_of(manifest, store.names)
        yield name, Memory(own, chat, catalogs, shape, batch, index, directory, store.shared_rows, reader)


def stored_base(folder: RunFolder, moved_to: epath.PathLike | None = None) -> Base:
    """The run's base model, at the revision that it was trained on."""
    stored = folder.manifest.base
    name = moved_to or stored["name"]
    require(
        moved_to or not name.startswith("/") or epath.Path(name).exists(),
        f"The run's base model is no longer at {name}. Say where it is with --base.",
    )
    base = Base.find(name, stored["revision"] if str(name) == stored["name"] else None)
    pinned = base.revision is not None and base.revision == stored["revision"]  # Spares hashing gigabytes.
    require(
        pinned or hosts.on_primary(lambda: base.checksum) == stored["checksum"],
        f"{folder.root} was trained on other weights than those now at {name}. Give the original base model as --base.",
    )
    return base
